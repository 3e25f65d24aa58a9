"""A regular package, since torchstain installs one of this name, which would be found before a mere folder."""
