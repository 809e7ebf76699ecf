"""Metrics, bootstrap intervals, costs, segments and model selection."""
