# @package data
each:
  used:
    code: {weight: 1}
