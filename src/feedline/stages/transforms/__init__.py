"""Stages that compute fields when a batch is fetched."""
