"""What every other room builds on: errors, options, pixels and addresses."""
