# @package _global_
# Arithmetic that the small model learns in minutes, with no SFT. It reads GSM8K's files too.
defaults:
  - override /task: language
  - override /reward: functions
  - override /kl: none
  - override /lr: linear

data:
  kind: math
reward:
  functions: [math_answer, math_format]
sampling:
  temperature: 0.7
  max_new_tokens: 20
grpo:
  max_steps: 50
  lr: ${lever_grpo.lora_or_full:3.0e-4,1.0e-6}
  eval_every: 10
optimizer:
  micro_batch_size: 32
