"""TITAN, PRISM and GigaPath in plain PyTorch. Their memory grows only in step with the number of patches.

Each module's names are those of the published checkpoint. Each takes features (N, D), level-0 corners (N, 2) and a
patch's side, and returns one vector.
"""
