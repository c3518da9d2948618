# @package data
each:
  used:
    code: {weight: 0.7}
    prose: {weight: 0.3}
