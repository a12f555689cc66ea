"""The command line: arguments, tables and plots."""
