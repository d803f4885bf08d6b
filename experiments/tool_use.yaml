# @package _global_
# Three tools, one of which has the answer. SFT shows how to call one, and GRPO finds which.
defaults:
  - override /task: language
  - override /reward: functions
  - override /kl: none
  - override /lr: linear

data:
  kind: tool_use
environment:
  factory: lever_grpo.tasks.tool_use:Records
  max_turns: 2
  max_observation_tokens: 32
chat:
  template: chatml_tools # SmolLM2's own has no tools
reward:
  functions: [right_number]
sampling:
  max_new_tokens: 64
sft:
  max_steps: 24
  lr: ${lever_grpo.lora_or_full:1.0e-3,2.0e-5}
  prompts_per_step: 4
grpo:
  max_steps: 36
  lr: ${lever_grpo.lora_or_full:5.0e-4,1.0e-6}
  group_size: 4
  prompts_per_step: 6
  eval_every: 18
lr:
  warmup_steps: 4 # without it, Adam's first steps undo the form of a call
