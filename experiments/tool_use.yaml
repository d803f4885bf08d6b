# @package _global_
# Three tools, of which one has the answer. SFT shows the form of a call, and GRPO finds which to make.
defaults:
  - override /task: language
  - override /reward: functions
  - override /kl: none
  - override /lr: linear

data:
  kind: tool_use
environment:
  factory: lever_grpo.tasks.tool_use:Library
  max_turns: 2
  max_observation_tokens: 32
chat:
  template: chatml_tools # SmolLM2's own has no tools
reward:
  functions: [right_number]
sampling:
  max_new_tokens: 64
sft:
  max_steps: 40
  lr: 1.0e-3
grpo:
  max_steps: 40
  lr: 3.0e-4
  group_size: 6
  prompts_per_step: 6
  eval_every: 10
