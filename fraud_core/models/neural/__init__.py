"""The neural models, and the input encoding and training loop that they share."""
