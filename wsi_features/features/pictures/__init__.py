"""Pictures of slides, of their patches, and of values for each patch."""
