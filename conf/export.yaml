defaults:
  - config
  - _self_

run: null # a run's folder
merge: false # fold an adapter into its base model
dtype: float32 # of a merged model; half precision rounds a small update away
output: null # the folder to write

hydra:
  run:
    dir: . # nothing is written but `output`
