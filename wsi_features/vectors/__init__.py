"""One vector for each slide or patient: making them, and reading them back."""
