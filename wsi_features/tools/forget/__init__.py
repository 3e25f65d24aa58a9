"""Removing all that a folder holds of some patients."""
