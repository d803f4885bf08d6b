defaults:
  - config
  - _self_

run: null # the folder of a finished run
