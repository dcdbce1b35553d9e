"""Pure functions from records to derived rows."""
