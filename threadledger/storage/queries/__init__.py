"""Parameterised queries. Callers pass filter objects, never SQL."""
