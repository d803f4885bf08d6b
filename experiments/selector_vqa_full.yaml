# @package _global_
# OK-VQA at full size, for a GPU. Give data.train and data.test, each a questions file.
defaults:
  - override /task: selector
  - override /reward: hard_plus_gtprob
  - override /model: qwen2_5_vl_3b
  - override /image_encoder: clip_vit_b32

reader:
  template: "Question: {input}\nShort answer: {answer}\n"
  max_new_tokens: 5
data:
  train: ???
  max_train: 10000 # the bank, whose images the export holds
selector:
  encoder: openai/clip-vit-base-patch32
media:
  size: 448
  cache_gb: 8.0
collect:
  max_prompts: 6400 # 800 queries
grpo:
  group_size: 8
