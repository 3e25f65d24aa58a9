"""Making maps: from drawn regions, by clustering, or from text."""
