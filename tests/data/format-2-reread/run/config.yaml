output: run
resume: auto
seed: 0
model:
  path: model
  tokenizer: tokenizer
  trust_remote_code: false
  dtype: float32
  adapter: null
  lora:
    rank: 1
    alpha: null
    targets:
    - all-linear
critic:
  path: null
  lr: null
  warmup: 0
  detach: true
reference:
  path: null
data:
  train:
  - data
  input: []
  keep: null
  eval: null
  prompt_key: null
  answer_key: null
  chat: false
  chat_template: null
  chat_template_kwargs: {}
  max_prompt_tokens: 1024
  overlong: drop
  shuffle: true
reward:
- fn: keyed.py
  model: null
  url: null
  input: auto
  label: null
  weight: 1.0
  name: null
  convention: auto
  kwargs:
    api_key: first-key
    scale: 2
  timeout: 60.0
  retries: 4
  on_error: stop
  isolate: false
  workers: null
  pattern: null
  free_tokens: 0
rollout:
  engine: hf
  tensor_parallel: 1
  offload: auto
  max_logprob_gap: auto
  vllm: {}
  max_tokens: 6
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  repetition_penalty: 1.0
  stop: []
  prompts: 2
  samples: 2
  extra_prompts: 0
  deepspeed: {}
env:
  path: null
  kwargs: {}
  tools: []
  max_turns: 4
  turn_tokens: null
  timeout: 60.0
algo:
  name: grpo
  advantage: group
  loss: clip
  aggregation: token
  kl_coef: 0.0
  kl_in: loss
  kl_estimator: k3
  kl_target: null
  kl_horizon: 10000
  clip: 0.2
  clip_high: null
  dual_clip: 3.0
  importance_cap: 2.0
  correction: token
  entropy_coef: 0.0
  refills: 0
  overlong_share: 0.0
  overlong_penalty: 1.0
  mask_truncated: false
  gamma: 1.0
  lam: 0.95
  value_clip: 0.2
  value_coef: 0.5
train:
  steps: 1
  max_minutes: null
  lr: 1.0e-05
  schedule: constant
  warmup: 0
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  max_grad_norm: 1.0
  epochs: 1
  minibatches: 1
  zero_stage: auto
  micro_batch_tokens: auto
  gradient_checkpointing: auto
  offload_optimizer: auto
  deepspeed: {}
checkpoint:
  every: 50
  keep: 2
  older: weights
eval:
  every: 0
  samples: 1
  temperature: null
  max_tokens: null
generate:
  strip_think: false
  parse: null
score:
  write: scores
task:
  kind: generate
  shots: 0
  sweep: all
  category_key: null
  chunk: null
wandb:
  mode: disabled
  project: rlhf
  entity: null
  name: null
  group: null
  tags: []
ray:
  workers: 0
  address: null
