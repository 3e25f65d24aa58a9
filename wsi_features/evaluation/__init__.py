"""Metrics, intervals and checks, from a table of predictions."""
