"""Files on servers."""
