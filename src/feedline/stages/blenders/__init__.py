"""Mixers that hold given shares at every prefix."""
