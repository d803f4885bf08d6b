# @package _global_
# A larger model answers in one word when it is asked to, and teaches the small one. No reward trains it.
defaults:
  - override /task: language
  - override /reward: functions
  - override /kl: none

teacher:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  reward_weight: 0.0
sampling:
  max_new_tokens: 10
grpo:
  max_steps: 32
  lr: ${lever_grpo.lora_or_full:3.0e-4,1.0e-6}
  prompts_per_step: 2
  group_size: 4
  eval_every: 4
