# @package _global_
# Your own rows and reward functions, in TRL's formats.
defaults:
  - override /task: language
  - override /reward: functions
