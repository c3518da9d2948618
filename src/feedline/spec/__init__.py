"""Reading a spec: YAML, Hydra composition, overrides, and where each value was written."""
