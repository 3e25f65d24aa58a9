"""Slides: lists, readers, tissue, tiling and bags."""
