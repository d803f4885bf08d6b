# @package _global_
# The selector for questions about images, with a vision-language reader on small images.
defaults:
  - override /task: selector
  - override /reward: hard_plus_gtprob
  - override /model: smolvlm2_256m
  - override /image_encoder: dinov2_small

reader:
  template: "Question: {input}\nShort answer: {answer}\n"
  max_new_tokens: 5
media:
  size: 256
collect:
  max_prompts: 960
rce:
  epochs: 10
grpo:
  epochs: 10
