"""Training models on features, applying them, and `BagDataset`. It reads output folders, and never a slide.

`resolving` turns the tables into a `Study`, `planning` lists its models, `training` fits them, and `predicting` applies
them to another cohort. A model's *record* is what training.json says of it, and its *stamp* is a digest of all that
decides its weights.
"""
