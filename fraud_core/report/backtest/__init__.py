"""Rendering of a backtest."""
