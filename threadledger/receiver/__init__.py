"""OTLP transports, and conversion between OTLP bytes and record batches."""
