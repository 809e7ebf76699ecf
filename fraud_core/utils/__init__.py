"""Infrastructure that knows nothing of tables or models."""
