"""Sources of raw rows: local and remote files, FDB sets and generated data."""
