"""Loose images, shards, prompts and retrieval datasets, on the same engine as slides."""
