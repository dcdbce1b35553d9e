"""Geometry of the charts on the pages."""
