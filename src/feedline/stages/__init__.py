"""The built-in stages: one folder for each kind, one stage a file."""
