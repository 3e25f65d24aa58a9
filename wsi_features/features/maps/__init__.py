"""Maps, which give each patch a score for each class, and what follows from them: areas, and choosing patches."""
