# @package _global_
task: selector

data:
  sample: labels # without data.train, the generated rows have one label each, or ten `votes`
  scenes: 80 # with an image_encoder, the generated training images; each has three questions
  rollouts: null # stored groups: the output of `collect`, or a Lever-Plus file
  embeddings: null # one [N, d] tensor whose rows the ids in data.rollouts name
  keep_fallback: false # keep selections whose vqa_eval_mode is "fallback"
  rescale_scores: false # stretch each group of beam scores to 0..1

selector:
  encoder: sentence-transformers/all-MiniLM-L6-v2
  shots: 2
  pool_size: 64
  pool: mixed # nearest, nearest_text, nearest_image, random, or mixed: three quarters nearest, the rest random
  width: 256
  layers: 1
  use_answers: true # let the selector see each candidate's answer
  freeze_backbone: false # freeze the three projections during GRPO

image_encoder:
  name: null # with one, each row has an image, and the reader is a vision-language model

reader: # `model=` chooses the model
  instruction: "" # goes before the demonstrations
  template: "{input}\nLabel: {answer}\n"
  max_new_tokens: null # null fits the longest answer in the bank

collect: # the stored groups of RCE and offline GRPO
  max_prompts: 6000
  methods: [helpful, misleading, sampled, random, nearest, beam] # taken in turn

rce:
  epochs: 5 # 0 skips the stage
  lr: 1.0e-4
  temp_start: 2.0
  temp_end: 0.5
  prompts_per_step: 16
  skip_failed_groups: true # leave out groups with no correct selection
  eval_every: 500
