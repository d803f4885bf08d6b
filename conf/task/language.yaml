# @package _global_
task: language

data:
  kind: custom # how rows are read: custom, math, tool_use, fairness_hallucination, video_qa, negative_points, refine_mask or FILE.py:CLASS
  bbq_reply: letter # what a BBQ reply opens with: the option's letter, or its text
  sample: short # video_qa's generated clips have one or two actions, or two or three if `long`
  max_val: 64
  max_split_test: 200

model:
  quantization: null # nf4 holds the frozen base in 4 bits

chat:
  template: null # a Jinja file, chatml_tools, or a model whose template to take; null is the model's own
  system: null # a system message for conversations that have none
  wrap_text: null # send plain text as a user's message, not as text to continue; null does so for instructions
  prerendered: false # plain-text prompts hold the chat template already, control tokens and all
  arguments: {} # for the chat template: +chat.arguments.enable_thinking=false
  max_prompt_tokens: null # null is what the model's context leaves

environment: # with tools, a factory or an agent, a rollout is an episode of several turns
  tools: [] # each is FILE.py:NAME, of a function, a pair of a JSON schema and a function, or a list
  factory: null # FILE.py:CLASS, or a dict of them by the rows' `environment` column
  agent: null # FILE.py:FUNCTION, which gets an OpenAI-compatible address
  max_turns: 8 # of the policy's
  max_observation_tokens: 1024 # of one message; a longer one is cut
  images: false # whether observations hold images; it matters only if no row has one
  timeout: 60.0 # seconds for one call
  concurrency: null # calls at once; null is 64 in workers, and one sync call in the trainer

lora:
  r: 16 # 0 trains every weight
  alpha: null # null is twice r
  targets: attention # each layer's token mixer; or all-linear, or a list such as [q_proj, v_proj]

# The parts of a vision-language model that train, in full or through LoRA.
tune_mm_llm: true # the language model and its head
tune_mm_mlp: true # the connector
tune_mm_vision: false # the vision tower

media: # a clip gives evenly spaced frames
  seconds_per_frame: 2.0
  min_frames: 4
  max_frames: 8

segmenter: # for negative_points and refine_mask
  name: facebook/sam2.1-hiera-tiny
  size: 1024 # the side that it scales images to
  coordinates: unit # the policy's are in 0..1, or `pixels` of the image as it sees it

execution:
  attention: shared # the fast path; sdpa, eager or flash_attention_2 take the plain one
  memory_gb: null # of each device, which batches are sized to fit; null is all that it has
  gradient_checkpointing: null # null recomputes activations only when the memory needs it
  compile: null # run the layers under torch.compile; null does when training on a GPU
  isolation: auto # code named in the settings runs in workers; process: also objects given to fit; none: no code
  cuda_graphs: true # replay decoding steps on a GPU

sampling:
  top_p: 1.0
  top_k: null
  min_p: 0.0 # leave out tokens below this share of the likeliest one's probability
  min_new_tokens: 0
  max_new_tokens: 64 # of a completion, or of a whole episode with its observations
  presence_penalty: 0.0
  frequency_penalty: 0.0
  stop: [] # strings that end a completion
  batch_size: null # rows generated at once; null is as many as fit

sft:
  max_steps: 0 # 0 skips the stage
  lr: ${lever_grpo.lora_or_full:2.0e-4,2.0e-5}
  prompts_per_step: 8
  eval_every: 100

grpo:
  mode: online
  epochs: null
  max_steps: 100
  lr: ${lever_grpo.lora_or_full:1.0e-4,1.0e-6} # the second is for lora.r=0
  group_size: 8
  prompts_per_step: 4
  reduction: token_mean
  eval_every: 25

completions: # the training groups that go to completions.jsonl
  every_steps: 10 # and the first and the last; null writes none
  groups: 4 # of such a step
  max_characters: 4000 # of a text, whose middle is cut out
  max_mb: 20.0 # of the file, which is thinned to stay below that

optimizer:
  micro_batch_size: null # as many samples as fit

teacher: # on-policy distillation
  name: null # a model, a run's folder, or a server's name for its model
  base_url: null # of an OpenAI-compatible server; null loads the teacher beside the policy
  weight: 1.0 # of its log-prob less the policy's, in each token's advantage
  reward_weight: 1.0 # of the reward's advantage; 0 distils alone
  api_key_env: null
  concurrency: 8
  timeout: 60.0
  retries: 4
  outage_timeout: 600.0

judge: # used when reward.functions lists `judge`
  name: null
  base_url: null
  rubric: The top score is for a reply that is correct, supported and fair. The lowest is for one that is wrong, made up or prejudiced.
  low: -1.0
  high: 1.0
  tasks: null # the tasks that it judges; null is all
  temperature: 0.0
  api_key_env: null # the variable that holds the key; null sends OPENAI_API_KEY to OpenAI alone
  concurrency: 8
  timeout: 60.0
  retries: 4
  outage_timeout: 600.0 # seconds to wait for a server that has stopped answering
