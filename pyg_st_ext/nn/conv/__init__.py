"""Graph convolutions, a `MessagePassing` layer per file."""
