"""Filters and results that several services share."""
