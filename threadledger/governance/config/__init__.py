"""The active policy and prices, and the reloading of their files."""
