"""Describing, reading and splitting a table of transactions."""
