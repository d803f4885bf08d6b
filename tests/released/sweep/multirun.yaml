hydra:
  run:
    dir: ${lever_grpo.either:${resume},outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}}
  sweep:
    dir: sweep
    subdir: ${hydra.job.num}
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra_plugins.lever_grpo_sweeper.SequentialSweeper
    max_batch_size: null
    params: null
  help:
    app_name: lever-grpo
    header: '${hydra.help.app_name} is powered by Hydra.

      '
    footer: 'Powered by Hydra (https://hydra.cc)

      Use --hydra-help to view Hydra specific help

      '
    template: '${hydra.help.header}

      == Configuration groups ==

      Compose your configuration from those groups (group=option)


      $APP_CONFIG_GROUPS


      == Config ==

      Override anything in the config (foo.bar=value)


      $CONFIG


      ${hydra.help.footer}

      '
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    formatters:
      simple:
        format: '[%(asctime)s][HYDRA] %(message)s'
    handlers:
      console:
        class: logging.StreamHandler
        formatter: simple
        stream: ext://sys.stdout
    root:
      level: WARNING
      handlers:
      - console
    loggers:
      logging_example:
        level: DEBUG
      hydra:
        level: INFO
    disable_existing_loggers: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  env: {}
  mode: MULTIRUN
  searchpath: []
  callbacks:
    sweep_dir:
      _target_: lever_grpo.commands.multirun.SweepDirCallback
  output_subdir: null
  overrides:
    hydra:
    - hydra.sweep.dir=sweep
    - hydra.mode=MULTIRUN
    task:
    - experiment=custom
    - logger=none
    - reward.functions=[parity.py:even]
    - data.max_val=2
    - data.max_test=2
    - sampling.max_new_tokens=4
    - grpo.group_size=2
    - grpo.prompts_per_step=2
    - model.name=model
    - data.train=alpaca.jsonl
    - lora.r=2
    - grpo.max_steps=1
    - grpo.lr=0.01,0.02
  job:
    name: command_line
    chdir: null
    override_dirname: data.max_test=2,data.max_val=2,data.train=alpaca.jsonl,experiment=custom,grpo.group_size=2,grpo.lr=0.01,0.02,grpo.max_steps=1,grpo.prompts_per_step=2,logger=none,lora.r=2,model.name=model,reward.functions=[parity.py:even],sampling.max_new_tokens=4
    id: ???
    num: ???
    config_name: config
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: HERE
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: HERE/conf
      schema: file
      provider: main
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      sweep: null
      method: null
      experiment: custom
      image_encoder: null
      segmenter: null
      task: language
      logger: none
      trainer: auto
      sampler: local
      model: smollm2_135m
      reward: functions
      curriculum: none
      lr: constant
      kl: fixed
      clip: ppo
      advantage: zscore
      loss: ppo
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: default
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: basic
      hydra/launcher: basic
      hydra/output: default
  verbose: false
seed: 0
resume: null
init_from: null
branch_from: null
step: null
overwrite: false
cache_dir: ${oc.env:LEVER_GRPO_CACHE,${oc.env:XDG_CACHE_HOME,'~/.cache'}/lever-grpo}
data:
  train: alpaca.jsonl
  val: null
  test: null
  input_column: null
  target_column: null
  task_column: null
  media_root: null
  max_train: null
  max_val: 2
  max_test: 2
  encoding: null
  skip_bad_rows: false
  legacy: false
  seed: 0
  kind: custom
  bbq_reply: letter
tasks: {}
media:
  size: null
  cache_gb: 1.0
  seconds_per_frame: 2.0
  min_frames: 4
  max_frames: 8
sampling:
  temperature: 1.0
  top_p: 1.0
  top_k: null
  min_p: 0.0
  min_new_tokens: 0
  max_new_tokens: 4
  presence_penalty: 0.0
  frequency_penalty: 0.0
  stop: []
  batch_size: null
eval:
  samples: 0
  temperature: null
sampler:
  name: local
method: null
loss:
  name: ppo
grpo:
  mode: online
  epochs: null
  online_steps: 0
  max_steps: 1
  lr: 0.0001
  group_size: 2
  prompts_per_step: 2
  updates_per_rollout: 1
  ratio: token
  reduction: token_mean
  entropy_coef: 0.0
  kl_bias_correction: false
  overlong_share: 0.0
  mask_truncated: false
  resample_rounds: 0
  eval_every: 25
optimizer:
  weight_decay: 0.0
  max_grad_norm: 1.0
  micro_batch_size: null
checkpoint:
  metric: reward
  every_steps: null
  keep: 5
  every_seconds: 60
  shard_above_gb: 4.0
callbacks: {}
loggers: {}
profiler: null
sweep:
  name: null
  arm: null
  arms: {}
  parts: {}
  margin: 1.5
  max_seeds: null
  baseline: null
  metric: null
  split: null
doctor:
  enabled: true
  on_fault: stop
  window: 48
  probe_every: 100
  live_warn: 0.2
  live_stop: 0.02
  solved: 0.8
  poor: 0.5
  unscored_stop: 0.95
  non_finite_stop: 3
  logprob_gap: null
  truncated: 0.5
  clipped: 0.5
  max_kl: 10.0
  kl_gradient: 1.0
advantage:
  name: zscore
  std_floor: 0.1
  scale: 1.0
  limit: 5.0
clip:
  name: ppo
  low: 0.2
  high: 0.2
kl:
  name: fixed
  beta: 0.02
lr:
  name: constant
  warmup_steps: 0
curriculum:
  name: none
reward:
  name: functions
  functions:
  - parity.py:even
  weights: null
  accuracy: null
  correct_at: 1.0
  completions: auto
  timeout: 300.0
  retries: 2
  on_error: stop
model:
  kind: local
  name: model
  dtype: auto
  trust_remote_code: false
  quantization: null
trainer:
  accelerator: auto
  strategy: single
  devices: 1
  num_nodes: 1
logger:
  kind: none
task: language
chat:
  template: null
  system: null
  wrap_text: false
  prerendered: false
  arguments: {}
  max_prompt_tokens: null
environment:
  tools: []
  factory: null
  max_turns: 8
  max_observation_tokens: 1024
  images: false
  timeout: 60.0
  concurrency: 64
lora:
  r: 2
  alpha: null
  targets: attention
tune_mm_llm: true
tune_mm_mlp: true
tune_mm_vision: false
segmenter:
  name: facebook/sam2.1-hiera-tiny
  size: 1024
  coordinates: unit
execution:
  attention: shared
  memory_gb: null
  gradient_checkpointing: null
  cuda_graphs: true
sft:
  max_steps: 0
  lr: 0.0002
  prompts_per_step: 8
  eval_every: 100
completions:
  every_steps: 10
  groups: 4
  max_characters: 4000
  max_mb: 20.0
judge:
  name: null
  base_url: null
  rubric: The top score is for a reply that is correct, supported and fair. The lowest
    is for one that is wrong, made up or prejudiced.
  low: -1.0
  high: 1.0
  tasks: null
  temperature: 0.0
  api_key_env: OPENAI_API_KEY
  concurrency: 8
  timeout: 60.0
  retries: 4
  outage_timeout: 600.0
