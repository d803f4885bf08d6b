format_version: 1
stage: grpo
data_fingerprint: 33cb31882e4afbfa
config:
  task: language
  seed: 0
  resume: null
  init_from: null
  overwrite: false
  cache_dir: ~/.cache/lever-grpo
  data:
    train: HERE/clips.jsonl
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
    kind: video_qa
    bbq_reply: letter
  tasks: {}
  sampling:
    temperature: 1.0
    top_p: 1.0
    min_new_tokens: 0
    max_new_tokens: 4
    presence_penalty: 0.0
    frequency_penalty: 0.0
    stop: []
    batch_size: 64
  grpo:
    mode: online
    epochs: null
    online_steps: 0
    max_steps: 2
    lr: 0.0002
    group_size: 2
    prompts_per_step: 2
    updates_per_rollout: 1
    ratio: token
    reduction: token_mean
    entropy_coef: 0.0
    mask_truncated: false
    resample_rounds: 0
    eval_every: 6
  optimizer:
    weight_decay: 0.0
    max_grad_norm: 1.0
    micro_batch_size: 16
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
    name: HERE/vlm
    dtype: auto
    trust_remote_code: false
  reward:
    name: functions
    functions:
    - menu_accuracy
    - answer_format
    weights:
    - 0.7
    - 0.3
    accuracy: null
    correct_at: 1.0
    timeout: 300.0
  chat:
    system: null
    wrap_text: false
    prerendered: false
    arguments: {}
    max_prompt_tokens: null
  lora:
    r: 1
    alpha: null
    targets:
    - q_proj
    - k_proj
    - v_proj
    - o_proj
  execution:
    attention: shared
    gradient_checkpointing: false
  sft:
    max_steps: 1
    lr: 0.001
    prompts_per_step: 2
    eval_every: 20
  judge:
    name: null
    base_url: null
    api_key_env: OPENAI_API_KEY
    concurrency: 8
    timeout: 60.0
    retries: 4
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
    size: 32
    cache_gb: 0.55
  segmenter:
    name: facebook/sam2.1-hiera-tiny
    size: 1024
    coordinates: unit
  tune_mm_llm: true
  tune_mm_mlp: true
  tune_mm_vision: false
