"""From rows to tensors: layout, padding, masks and labels."""
