"""Checks records, seals and derived rows against each other."""
