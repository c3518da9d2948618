"""Files, local and remote, and the indexes that make their rows addressable."""
