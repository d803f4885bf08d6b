# @package _global_
# Ways to turn rewards into advantages. Rank and RLOO coincide on rewards of only 0 and 1.
defaults:
  - /folders: named
  - _self_

sweep:
  name: advantage
hydra:
  sweeper:
    params:
      advantage: zscore,rank,centered,rloo
      seed: 0,1,2
