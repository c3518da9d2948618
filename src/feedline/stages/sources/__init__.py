"""Stages that turn files or Python objects into samples."""
