# @package _global_
# Which examples the first epochs may use.
defaults:
  - /folders: named
  - _self_

sweep:
  name: curriculum
hydra:
  sweeper:
    params:
      curriculum: none,positive_first,easy_to_hard
      seed: 0,1,2
