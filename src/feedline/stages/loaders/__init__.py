"""Stages that put batches on a device."""
