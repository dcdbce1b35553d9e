"""The ClickHouse client, the schema, all SQL, and the files in the data directory."""
