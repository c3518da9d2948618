# @package data
root: ${oc.env:CORPORA}
runner: {workers: 8}
expect: {world_size: 64}
