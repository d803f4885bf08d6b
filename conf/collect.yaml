defaults:
  - config
  - _self_

output: null # null is rollouts.json in the output folder
