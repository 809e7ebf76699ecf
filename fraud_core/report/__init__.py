"""Rendering of results: HTML pages, Markdown, model cards and terminal tables."""
