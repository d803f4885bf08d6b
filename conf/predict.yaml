defaults:
  - config
  - _self_

run: null # the folder of a finished run
input: null
output: null # .jsonl or .json

hydra:
  run:
    dir: . # nothing is written but `output`
