"""Parsers of delimited text, numbers, times and identifiers."""
