"""Decoding a slide's stored tiles ourselves."""
