# @package _global_
# Negative points that correct SAM2's first mask, at full size, for a GPU. Give data.train.
defaults:
  - override /task: language
  - override /reward: functions
  - override /model: qwen2_5_vl_7b
  - override /segmenter: sam2_large

data:
  kind: refine_mask
  train: ???
  max_val: 200
  max_split_test: 2000
reward:
  functions: [gain, negatives, valid]
  weights: [1.0, 0.3, 0.1]
  correct_at: 0.05
  timeout: 1800.0
lora:
  r: 64
  targets: all-linear
media:
  size: 840
  cache_gb: 4.0
segmenter:
  coordinates: pixels
sampling:
  temperature: 0.7
  max_new_tokens: 64
sft:
  max_steps: 200
  lr: ${lever_grpo.lora_or_full:1.0e-4,2.0e-5}
  eval_every: 50
grpo:
  max_steps: 500
  lr: ${lever_grpo.lora_or_full:1.0e-5,1.0e-6}
  eval_every: 50
