"""Compiles feature specs to instructions, and executes them on events."""
