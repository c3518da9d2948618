"""Stages that group items into packed rows or batches."""
