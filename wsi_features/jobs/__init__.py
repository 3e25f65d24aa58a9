"""A job, and the worker that takes it through its stages: tiling, embedding, and making vectors."""
