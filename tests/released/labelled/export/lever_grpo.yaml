format_version: 1
stage: grpo
data_fingerprint: c21706c26636b583
config:
  task: selector
  seed: 0
  resume: null
  init_from: null
  overwrite: false
  cache_dir: ~/.cache/lever-grpo
  data:
    train: HERE/labelled.csv
    val: null
    test: null
    input_column: null
    target_column: null
    task_column: null
    media_root: null
    max_train: null
    max_val: 2
    max_test: 2
    skip_bad_rows: false
    seed: 0
    sample: labels
    rollouts: null
    embeddings: null
    keep_fallback: false
    rescale_scores: false
  tasks: {}
  sampling:
    temperature: 1.0
  grpo:
    mode: offline
    epochs: 5
    online_steps: 0
    max_steps: 2
    lr: 5.0e-05
    group_size: 2
    prompts_per_step: 2
    updates_per_rollout: 1
    ratio: token
    reduction: sequence_mean
    entropy_coef: 0.0
    mask_truncated: false
    resample_rounds: 0
    eval_every: 500
  optimizer:
    weight_decay: 0.0
    max_grad_norm: 1.0
    micro_batch_size: 256
  checkpoint:
    metric: reward
    every_seconds: 60.0
  doctor:
    enabled: true
    on_fault: warn
    window: 48
    probe_every: 100
    live_warn: 0.2
    live_stop: 0.02
    solved: 0.8
    poor: 0.5
    unscored_stop: 0.5
    non_finite_stop: 3
    logprob_gap: null
    truncated: 0.5
    clipped: 0.5
    max_kl: 10.0
    kl_gradient: 1.0
  sweep:
    name: null
    arm: null
    arms: {}
    parts: {}
  advantage:
    name: zscore
    scale: 1.0
    limit: 5.0
    std_floor: 0.1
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
  trainer:
    accelerator: auto
    strategy: single
    devices: 1
    num_nodes: 1
  logger:
    kind: none
  model:
    kind: local
    name: HERE/model
    dtype: auto
    trust_remote_code: false
  reward:
    name: hard_plus_gtprob
    hard_weight: 1.0
    soft_weight: 1.0
  selector:
    encoder: HERE/encoder
    shots: 2
    pool_size: 3
    pool: mixed
    width: 4
    layers: 1
    use_answers: true
    freeze_backbone: false
  reader:
    instruction: ''
    template: '{input}

      Label: {answer}

      '
    max_new_tokens: 3
  collect:
    max_prompts: 6000
    methods:
    - helpful
    - misleading
    - sampled
    - random
    - nearest
    - beam
  rce:
    epochs: 1
    lr: 0.0001
    temp_start: 2.0
    temp_end: 0.5
    prompts_per_step: 16
    skip_failed_groups: false
    eval_every: 500
  media:
    size: null
    cache_gb: 1.0
  image_encoder:
    name: null
