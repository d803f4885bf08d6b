# @package _global_
# A pointer selector of in-context examples: RCE, then GRPO on the same stored groups.
defaults:
  - override /task: selector
  - override /reward: hard_plus_gtprob
