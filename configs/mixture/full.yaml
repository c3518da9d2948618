# @package data
# web and math are only on the cluster.
each:
  used:
    web: {weight: 0.6}
    code: {weight: 0.2}
    math: {weight: 0.1}
    prose: {weight: 0.1}
