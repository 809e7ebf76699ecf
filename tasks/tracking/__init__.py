"""The MLflow adapter. No other package imports mlflow."""
