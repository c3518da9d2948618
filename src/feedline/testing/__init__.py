"""Checks for stage authors."""
