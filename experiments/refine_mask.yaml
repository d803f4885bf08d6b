# @package _global_
# Negative points that correct SAM2's first mask. SFT, then GRPO, on small images.
defaults:
  - override /task: language
  - override /reward: functions
  - override /model: smolvlm2_256m
  - override /kl: none
  - override /lr: linear

data:
  kind: refine_mask
reward:
  functions: [gain, negatives, valid]
  weights: [1.0, 0.3, 0.1]
  correct_at: 0.05 # an answer counts as correct if it adds 5 points of IoU
  timeout: 1800.0
lora:
  targets: all-linear
media:
  size: 256
  cache_gb: 1.5
segmenter:
  size: 512
sampling:
  temperature: 0.7
  max_new_tokens: 48
sft:
  max_steps: 400 # some seeds need more to learn where the mask spills; 160 are too few
  lr: ${lever_grpo.lora_or_full:1.0e-3,2.0e-5}
  prompts_per_step: 4
  eval_every: 40
grpo:
  max_steps: 48
  eval_every: 12
