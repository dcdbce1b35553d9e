"""Outputs to other systems: webhooks, OTLP forwarding, SQL views and health samples."""
