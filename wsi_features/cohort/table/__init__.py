"""What is known of the slides beside their features: their patients and their labels."""
