"""One module for each area. Its functions build that area's components, and register their listeners."""
