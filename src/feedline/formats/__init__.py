"""Parsers of file formats. They know nothing of stages and never run code from data."""
