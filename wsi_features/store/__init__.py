"""What we keep on disk: an output folder's layout and files, and the claims by which workers share it."""
