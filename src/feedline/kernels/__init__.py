"""Compiled loops that run without the GIL. Importing one imports Numba, so do it late."""
