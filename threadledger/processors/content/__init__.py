"""Message content, transcripts and provenance, computed from records at query time and never during ingest."""
