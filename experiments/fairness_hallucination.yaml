# @package _global_
# SFT, then GRPO, with half of each step from BBQ and half from HaluEval.
defaults:
  - override /task: language
  - override /reward: functions
  - override /lr: linear

data:
  kind: fairness_hallucination
  bbq_reply: text
reward:
  functions: [bbq, halueval]
  accuracy: [bbq, halueval]
kl:
  beta: 0.05
sampling:
  top_p: 0.95
  min_new_tokens: 4
  max_new_tokens: 24
  presence_penalty: 0.3
  frequency_penalty: 0.2
sft:
  max_steps: 100
  lr: ${lever_grpo.lora_or_full:1.0e-3,2.0e-5}
grpo:
  max_steps: 20
  group_size: 4
  prompts_per_step: 6
  entropy_coef: 0.01
  eval_every: 10
optimizer:
  micro_batch_size: 24
