"""Indexes: where each row's values lie."""
