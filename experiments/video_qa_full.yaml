# @package _global_
# Video question answering at full size, for a GPU. Give data.train.
defaults:
  - override /task: language
  - override /reward: functions
  - override /model: qwen2_5_vl_3b
  - override /lr: cosine

data:
  kind: video_qa
  train: ???
  max_val: 256
  max_split_test: 2000
chat:
  system: Think inside <think></think>, then answer inside <answer></answer>.
reward:
  functions: [menu_accuracy, think_format]
  weights: [0.7, 0.3]
kl:
  beta: 0.1
lora:
  r: 0
media:
  size: 448
sampling:
  temperature: 0.7
  top_p: 0.9
  max_new_tokens: 256
sft:
  lr: 2.0e-5
grpo:
  max_steps: 500
  lr: 2.0e-5
  eval_every: 50
checkpoint:
  every_seconds: 1800 # each is about 60 GB
