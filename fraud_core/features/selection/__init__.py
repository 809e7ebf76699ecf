"""Proposing candidate features, and selecting those that help on the training rows."""
