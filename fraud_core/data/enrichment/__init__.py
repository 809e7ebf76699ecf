"""Columns that are added to each row: `[derived]` expressions and `[[lookups]]`."""
