format_version: 1
id: e7258895d162
experiment: custom
date: '2027-01-02'
data_fingerprint: bd30796ff155d6ab
models:
  model.name:
    weights: 6fa9e2e2fe0ec4e4
    config.json: 59aba5c0a63fe632
    tokenizer.json: 5cc9339df0878600
    tokenizer_config.json: 4e2265e50f685262
    chat_template.jinja: c6aa5664576cae6d
job: null
launch: null
files:
  HERE/pictures.jsonl: c34242f1d2eb
  HERE/vlm: 0cc7e87a69e4
  HERE/parity.py: 27f5f862326b
code:
  HERE/parity.py:even: 276c849a6401
has_media: true
parent: null
config:
  task: language
  seed: 0
  resume: null
  init_from: null
  branch_from: null
  step: null
  overwrite: false
  cache_dir: ~/.cache/lever-grpo
  data:
    train: HERE/pictures.jsonl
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
    legacy: false
    skip_bad_rows: false
    seed: 0
    kind: custom
    bbq_reply: letter
  tasks: {}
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
  grpo:
    mode: online
    epochs: null
    online_steps: 0
    max_steps: 4
    lr: 0.01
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
    every_steps: 2
    keep: 5
    every_seconds: 60.0
    shard_above_gb: 4.0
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
  method: null
  loss:
    name: ppo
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
  loggers: {}
  callbacks: {}
  profiler: null
  model:
    kind: local
    name: HERE/vlm
    dtype: auto
    trust_remote_code: false
    quantization: null
  reward:
    name: functions
    functions:
    - HERE/parity.py:even
    weights: null
    accuracy: null
    correct_at: 1.0
    completions: auto
    timeout: 300.0
    retries: 2
    on_error: stop
  completions:
    every_steps: 10
    groups: 4
    max_characters: 4000
    max_mb: 20.0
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
  execution:
    attention: shared
    gradient_checkpointing: null
    memory_gb: null
    cuda_graphs: true
  sft:
    max_steps: 0
    lr: 0.0002
    prompts_per_step: 8
    eval_every: 100
  judge:
    name: null
    base_url: null
    api_key_env: OPENAI_API_KEY
    concurrency: 8
    timeout: 60.0
    retries: 4
    outage_timeout: 600.0
    rubric: The top score is for a reply that is correct, supported and fair. The
      lowest is for one that is wrong, made up or prejudiced.
    low: -1.0
    high: 1.0
    tasks: null
    temperature: 0.0
  media:
    seconds_per_frame: 2.0
    min_frames: 4
    max_frames: 8
    size: null
    cache_gb: 1.0
  segmenter:
    name: facebook/sam2.1-hiera-tiny
    size: 1024
    coordinates: unit
  tune_mm_llm: true
  tune_mm_mlp: true
  tune_mm_vision: false
