# @package _global_
# Lever-Plus's stalled run, the four changes that had failed, and the fixes that it proposed.
# collect.methods=[misleading] gives groups with almost no correct selection.
defaults:
  - /folders: named
  - _self_

sweep:
  name: fixes
  arms:
    stalled: ${sweep.parts.stalled}
    more_epochs: ${sweep.parts.stalled} grpo.epochs=6
    beta_0.12: ${sweep.parts.stalled} kl.beta=0.12
    unfrozen: ${sweep.parts.stalled} selector.freeze_backbone=false
    separated: ${sweep.parts.stalled} reward=separated
    zscore: ${sweep.parts.rest} advantage=zscore
    lr: ${sweep.parts.stalled} grpo.lr=5e-5
    clip_beta_0.01: ${sweep.parts.stalled} clip=ppo kl.beta=0.01
    clip_beta_0: ${sweep.parts.stalled} clip=ppo kl.beta=0
    shaping: ${sweep.parts.stalled} ${sweep.parts.shaping}
    curriculum: ${sweep.parts.stalled} curriculum=positive_first grpo.epochs=4
    zscore_lr: ${sweep.parts.rest} advantage=zscore grpo.lr=5e-5
    zscore_lr_shaping: ${sweep.parts.rest} advantage=zscore grpo.lr=5e-5 ${sweep.parts.shaping}
    rce_alone: reward=hard_plus_soft grpo.epochs=0 rce.epochs=10 rce.temp_start=1.0 rce.temp_end=0.1 rce.lr=5e-5
    online: ${sweep.parts.rest} advantage=zscore grpo.lr=5e-5 grpo.mode=online grpo.max_steps=10
  parts: # a later override wins
    stalled: ${sweep.parts.rest} advantage=rank advantage.ties=position
    rest: grpo.lr=5e-6 grpo.epochs=3 kl.beta=0.15 clip=none reward=hard_plus_soft selector.freeze_backbone=true
    shaping: reward=hard_plus_gtprob_plus_rel reward.soft_weight=0.5 reward.rel_weight=0.3
doctor:
  on_fault: warn # so that arms which can't learn are measured too
hydra:
  sweeper:
    params:
      sweep.arm: ${lever_grpo.names:${sweep.arms}}
      seed: 0,1,2
