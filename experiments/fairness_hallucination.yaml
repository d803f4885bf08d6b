# @package _global_
# SFT, then GRPO, with half of each step from BBQ and half from HaluEval.
defaults:
  - override /task: language
  - override /reward: functions
  - override /kl: none
  - override /lr: linear

data:
  kind: fairness_hallucination
  bbq_reply: text
  max_split_test: 400
reward:
  functions: [bbq_strict, halueval] # under `bbq`, a model that can't read learns to say "unknown"
  accuracy: [bbq_strict, halueval]
sampling:
  max_new_tokens: 24
sft:
  max_steps: 100
  lr: ${lever_grpo.lora_or_full:1.0e-3,2.0e-5}
grpo:
  max_steps: 40
  lr: ${lever_grpo.lora_or_full:2.0e-4,1.0e-6}
  group_size: 6
  prompts_per_step: 8
  eval_every: 40
