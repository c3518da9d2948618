# @package data
# From the launch folder, so that it is the same whatever Hydra's chdir does.
root: ${hydra:runtime.cwd}/demo/data
runner: {workers: 2}
