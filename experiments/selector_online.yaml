# @package _global_
# After the offline epochs the selector samples for itself, and the reader scores each step.
defaults:
  - selector
  - _self_

grpo:
  online_steps: 20
