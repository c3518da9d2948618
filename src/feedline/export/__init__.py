"""Prepare data ahead of a run, on one machine or on Ray: exports, indexes and caches."""
