# @package _global_
# GRPO's learning rate.
defaults:
  - /folders: named
  - _self_

sweep:
  name: lr
hydra:
  sweeper:
    params:
      grpo.lr: 5e-6,1.5e-5,5e-5,1.5e-4,5e-4
      seed: 0,1,2
