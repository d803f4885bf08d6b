# @package _global_
# For experiment=math: a KL term, no reward for the format, and the adaptive curriculum.
defaults:
  - /folders: named
  - _self_

sweep:
  name: math
  arms:
    default: kl=none
    beta_0.04: kl=fixed kl.beta=0.04
    answer_only: kl=none reward.weights=[1,0]
    curriculum: kl=none curriculum=adaptive
hydra:
  sweeper:
    params:
      sweep.arm: ${lever_grpo.names:${sweep.arms}}
      seed: 0,1,2
