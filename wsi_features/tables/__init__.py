"""Tables and JSON as users save them."""
