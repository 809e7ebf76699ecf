"""Scheduled retraining: data validation, the promotion gate, monitoring and the audit log."""
