"""Constants for comparing derived rows."""

ARRIVAL_COLUMNS = ["tenant", "opened", "updated", "received", "log_id", "seq", "events", "finding_id"]
"""These describe when and where a record arrived, so they differ between two deliveries of the same records."""
