"""Identities, API keys and OIDC tokens."""
