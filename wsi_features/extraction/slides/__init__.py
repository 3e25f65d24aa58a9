"""Slides as units: each gets a bag, and then a feature file for each encoder."""
