# @package _global_
# Which actions does a clip show? SFT, then GRPO, on small frames.
defaults:
  - override /task: language
  - override /reward: functions
  - override /model: smolvlm2_256m
  - override /lr: linear

data:
  kind: video_qa
  sample: long # no one frame answers these
reward:
  functions: [menu_accuracy, answer_format]
  weights: [0.7, 0.3]
media:
  size: 256
  cache_gb: 0.65 # enough for the sample data
sampling:
  max_new_tokens: 32
sft:
  max_steps: 40
  lr: ${lever_grpo.lora_or_full:1.0e-3,2.0e-5}
  prompts_per_step: 4
  eval_every: 20
grpo:
  max_steps: 30
  lr: ${lever_grpo.lora_or_full:2.0e-4,1.0e-6}
  eval_every: 10
