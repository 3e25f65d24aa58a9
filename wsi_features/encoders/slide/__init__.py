"""Methods that turn the features of a slide's patches into one vector."""
