"""Iterating a graph: ranks, threads, batches and saved states."""
