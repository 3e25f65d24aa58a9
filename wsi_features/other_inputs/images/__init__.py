"""Loose images as units."""
