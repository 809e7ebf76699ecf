"""Builders of the feature specs that fraudflow proposes."""
