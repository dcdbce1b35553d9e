"""Builds and wires the components, and runs the server process."""
