"""Stages that reorder, repeat or leave out items."""
