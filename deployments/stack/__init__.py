"""The local stack: Prefect and MLflow servers and workers, as supervised child processes."""
