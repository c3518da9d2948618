# Every corpus that there is. A mixture uses some of them, and only those are opened.
each:
  corpus:
    code: {path: code}
    prose: {path: prose}
    web: {path: "web/part-{00..63}"}
    math: {path: math}
