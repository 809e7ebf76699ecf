"""Screening of candidate columns for target leakage, identifiers and proxies of time."""
