"""WebDataset shards as units."""
