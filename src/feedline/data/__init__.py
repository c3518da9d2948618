"""What flows between stages: chunks, columns and fields."""
