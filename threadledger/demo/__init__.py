"""Synthetic traffic from a fleet of support agents, and a temporary server to display it."""
