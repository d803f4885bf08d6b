# @package _global_
# The selector's six rewards. They differ only on data with several answers to a question.
defaults:
  - /folders: named
  - _self_

sweep:
  name: reward
data:
  sample: votes # if there is no data.train
hydra:
  sweeper:
    params:
      reward: hard_plus_soft,separated,hard_only,soft_only,hard_plus_gtprob,hard_plus_gtprob_plus_rel
      seed: 0,1,2
