"""The only code that imports Hydra or OmegaConf. It is loaded when a spec needs them."""
