# @package _global_
# GSM8K at full size, for a GPU. Give data.train and data.test.
defaults:
  - override /task: language
  - override /reward: functions
  - override /model: qwen2_5_7b
  - override /lr: cosine

data:
  kind: math
  train: ???
  max_val: 256
  max_test: null
chat:
  system: "Work step by step, and end with #### and the number."
reward:
  functions: [math_answer, math_format]
  weights: [1.0, 0.2]
lora:
  targets: all-linear
sampling:
  max_new_tokens: 512
grpo:
  max_steps: 500
  lr: ${lever_grpo.lora_or_full:1.0e-5,1.0e-6}
  prompts_per_step: 16
  eval_every: 50
