"""A small part of Python's syntax: parsed, never run as code, and computed on whole columns."""
