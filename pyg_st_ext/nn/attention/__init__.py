"""Attention over nodes and steps."""
