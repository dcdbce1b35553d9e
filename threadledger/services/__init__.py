"""Use cases with typed filters and results, shared by the API and the pages."""
