"""Ingest batching, the spool flusher, the materializer and the audit log."""
