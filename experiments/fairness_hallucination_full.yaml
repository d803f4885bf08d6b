# @package _global_
# BBQ and HaluEval at full size, for a GPU. Give data.train=[BBQ_FOLDER,HALUEVAL_FILE].
defaults:
  - override /task: language
  - override /reward: functions
  - override /model: llama3_8b

data:
  kind: fairness_hallucination
  bbq_reply: text
  train: ???
  max_val: 256
  max_split_test: 2000
reward:
  functions: [bbq_strict, halueval]
  accuracy: [bbq_strict, halueval]
kl:
  beta: 0.05
lora:
  r: 8
sampling:
  max_new_tokens: 96
sft:
  max_steps: 200
  lr: ${lever_grpo.lora_or_full:5.0e-5,2.0e-5}
grpo:
  max_steps: 500
  lr: ${lever_grpo.lora_or_full:3.0e-6,1.0e-6}
  group_size: 6
  prompts_per_step: 8
  eval_every: 50
