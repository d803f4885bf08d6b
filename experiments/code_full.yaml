# @package _global_
# Programming problems at full size, for a GPU. Give data.train, in the form of MBPP, HumanEval or APPS.
defaults:
  - override /task: language
  - override /reward: functions
  - override /model: qwen2_5_7b
  - override /lr: cosine

data:
  kind: code
  train: ???
  max_val: 256
  max_test: null
chat:
  system: "Think the problem through, and end with the whole solution in one block of Python."
reward:
  functions: [code_tests]
lora:
  targets: all-linear
sampling:
  max_new_tokens: 1024
grpo:
  max_steps: 500
  lr: ${lever_grpo.lora_or_full:1.0e-5,1.0e-6}
  prompts_per_step: 16
  eval_every: 50
