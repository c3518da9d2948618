"""What a plan amounts to: figures, checks on them, tables and the page."""
