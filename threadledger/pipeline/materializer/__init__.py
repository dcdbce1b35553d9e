"""Keeps the derived tables up to date with the records. `materializer.py` is the entry point."""
