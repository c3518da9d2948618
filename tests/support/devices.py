"""Specs that end on a device."""

import numpy as np


def on(device, spec, **options):
    last = {"type": "to_device", "input": list(spec["stages"])[-1], "device": device, **options}
    return {**spec, "stages": {**spec["stages"], "device": last}}


def arrays(folder, **columns):
    np.savez(folder / "arrays.npz", **columns)
    return {"type": "arrays", "path": str(folder / "arrays.npz"), "shuffle": True}
