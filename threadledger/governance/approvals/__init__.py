"""The approval gate: proposals, votes and claims, each an attested record."""
