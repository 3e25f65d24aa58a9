"""What a browser shows: the report on a folder of features, the viewer of slides, and a model's results."""
