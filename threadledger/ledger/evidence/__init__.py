"""Exports one thread as a file that can be verified offline. docs/evidence-format.md specifies the format."""
