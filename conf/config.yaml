defaults:
  - _self_
  - loss: ppo
  - advantage: zscore
  - clip: ppo
  - kl: fixed
  - lr: constant
  - curriculum: none
  - reward: hard_plus_gtprob
  - model: smollm2_135m
  - sampler: local
  - trainer: auto
  - logger: wandb
  - task: selector
  - segmenter: null
  - image_encoder: null
  - experiment: selector
  - method: null
  - sweep: null
  - override hydra/job_logging: none

seed: 0 # the first weights, the order of the data, and sampling
resume: null # a run folder to continue
init_from: null # a finished run whose policy this one starts from
branch_from: null # a run whose GRPO this one goes on with, under other settings
step: null # GRPO's step to take from init_from, branch_from or run; `last` is the latest
overwrite: false # replace the results already in the output folder
migrated_from: null # the version that began a stored run, if it read data in another way
cache_dir: ${oc.env:LEVER_GRPO_CACHE,${oc.env:XDG_CACHE_HOME,'~/.cache'}/lever-grpo}

data:
  train: null # a file, a folder, hf:NAME or a list of these; null is generated sample data
  val: null # null splits it off the training data
  test: null
  input_column: null # null looks for the usual names
  prompt_columns: null # further columns that join the prompt; null takes a passage, options and a system message
  target_column: null
  task_column: null # names each row's task, when there are several; `file` is its file's name
  media_root: null # where images, clips and masks are; null is beside the file that names them
  max_train: null
  max_val: 300
  max_test: auto # all of a given test split, or up to max_split_test training rows; null is all of either
  max_split_test: 500
  encoding: null # of text files; null takes UTF-8, UTF-16, UTF-32 or Windows-1252
  skip_bad_rows: false
  on_omission: stop # or warn, where the rows show that the model would miss a part of them
  seed: 0 # splits and subsets; apart from `seed`, so that seeds share their data

tasks: {} # +tasks.NAME.share=2 +tasks.NAME.weight=0.5; both are 1 unless given

media:
  size: null # an image or frame gets at most this many pixels, squared; null is the model's choice
  tiles: true # under size=null, false shows SmolVLM each image as one tile
  cache_gb: 1.0 # of what a frozen image model has computed, kept in memory between steps

sampling:
  temperature: 1.0

eval:
  samples: 0 # of each held-out example, for avg@K and pass@K; 0 evaluates greedily alone
  temperature: null # null is sampling.temperature

sampler:
  name: local # set by its group

method: null # the paper whose recipe `method=` has set

loss:
  name: ppo # set by its group, or FILE.py:FUNCTION

grpo:
  mode: offline # offline: learn from stored groups; online: sample and score at every step
  epochs: 5 # 0 skips the stage; null runs until max_steps
  online_steps: 0 # steps on fresh samples after the offline epochs
  max_steps: null # ends the stage early; 0 skips it
  lr: 5.0e-5 # the peak of the `lr` schedule
  group_size: null # null is 8, or fewer for stored groups when collect.max_prompts is short
  prompts_per_step: 16 # over all ranks
  updates_per_rollout: 1
  ratio: token # or sequence
  reduction: sequence_mean # or token_mean, constant, sequence_sum
  entropy_coef: 0.0
  kl_bias_correction: true # multiply each token's KL estimate by its ratio, for an unbiased gradient
  overlong_share: 0.0 # the last share of the length limit, over which a reward falls by up to 1
  mask_truncated: false # leave samples that hit the length limit out of the loss
  resample_rounds: 0 # dynamic sampling: how often tied groups are replaced within a step
  eval_every: 500 # steps between validations; the stage's start and end always get one

optimizer: # AdamW, in both stages
  weight_decay: 0.0
  max_grad_norm: 1.0
  steps_unused: true # weights that a step does not use get a zero gradient, as under sharding
  micro_batch_size: 256 # samples in one forward pass; it changes memory, not the gradient

checkpoint:
  metric: reward # the validation metric that picks each stage's weights, or `last`
  mode: auto # max or min, for a metric whose direction is not known
  confidence: 0.95 # that the start has to be better with, to be kept over all of GRPO's steps
  every_steps: null # keep a checkpoint of every so many GRPO steps
  keep: 5 # the latest of those that stay; null is all
  every_seconds: 60 # or longer, so that saving takes under 5% of the time; 0 is every step
  shard_above_gb: 4.0 # a sharded run writes a larger checkpoint in parts, one from each rank

callbacks: {} # Lightning's: +callbacks.NAME._target_=FILE.py:CLASS, and its arguments beside that
loggers: {} # likewise, beside the one of the group `logger`
profiler: null # simple, advanced or pytorch

sweep:
  name: null # sweep=NAME fills in this and the next three
  arm: null # the one of `arms` that this job runs
  arms: {} # for each name, a line of overrides
  parts: {} # for those lines to share, by interpolation
  margin: 1.5 # points: an arm that is nearer than this to the baseline is the same
  max_seeds: null # add seeds to the unresolved arms, up to this many
  baseline: null # an arm's name; null is the first
  metric: null # a score of each example; null is avg@K with eval.samples, or else accuracy
  split: null # val or test; null is all the held-out rows that chose no checkpoint
  tune: [] # swept keys, such as [grpo.lr]: each arm is compared at its best values in validation

doctor:
  enabled: true
  on_fault: stop # or warn, which reports a fault and goes on
  window: 48 # groups: the checks read the fewest latest steps that hold this many
  probe_every: 100 # steps between the checks that run the model again
  live_warn: 0.2 # the share of live groups below which it warns
  live_stop: 0.02 # and below which it stops on stored groups
  solved: 0.8 # ties are no fault if this share of the samples is correct
  poor: 0.5 # below this share of correct samples, short or unvarying answers are a fault
  unscored_stop: 0.95 # the share of groups without scores above which it stops
  non_finite_stop: 3 # steps in a row
  logprob_gap: null # between sampler and trainer, per action; null fits the precision
  truncated: 0.5 # the share of samples cut off above which it warns
  clipped: 0.5 # likewise, of ratios
  max_kl: 10.0 # per action
  kl_gradient: 1.0 # the KL term's gradient norm over the reward's

hydra:
  help:
    app_name: lever-grpo
  callbacks:
    sweep_dir:
      _target_: lever_grpo.commands.multirun.SweepDirCallback
  hydra_logging: # Hydra's own lines, without every library's
    root:
      level: WARNING
    loggers:
      hydra:
        level: INFO
  output_subdir: null # the run writes its own config.yaml, after checking that the folder is free
  run:
    dir: ${lever_grpo.either:${resume},outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
