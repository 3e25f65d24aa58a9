"""Image encoders, from a name to a model."""
