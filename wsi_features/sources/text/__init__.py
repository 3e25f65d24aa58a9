"""Texts as units."""
