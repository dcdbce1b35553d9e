"""Table definitions, migrations and SQL views."""
