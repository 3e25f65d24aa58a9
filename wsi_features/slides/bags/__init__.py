"""Bags of patch coordinates, and the pixels that they stand for."""
