"""Encoders from typed columns to the numbers and category codes that models read."""
