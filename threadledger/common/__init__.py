"""Settings, metrics, the component protocol and small utilities that every layer may use."""
