"""Where the patches go: the tissue search, masks, and the grid laid over them."""
