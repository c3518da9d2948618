"""Adapters for training libraries."""
