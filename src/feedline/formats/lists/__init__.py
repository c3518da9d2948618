"""Lists that name other files."""
