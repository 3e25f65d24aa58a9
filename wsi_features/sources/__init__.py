"""What is embedded. Each source turns its input into units for the engine."""
