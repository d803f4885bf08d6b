# @package _global_
# One-line functions, paid if they pass their tests in the sandbox. It reads HumanEval's and MBPP's rows too.
defaults:
  - override /task: language
  - override /reward: functions
  - override /kl: none
  - override /lr: linear

data:
  kind: code
reward:
  functions: [code_tests]
sampling:
  temperature: 0.8
  max_new_tokens: 32
grpo:
  max_steps: 40
  lr: ${lever_grpo.lora_or_full:3.0e-4,1.0e-6}
  eval_every: 20
