# A starting point for GRPO. Put your own model, data and reward in; `rlhf grpo --help` lists every key.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:addition
  eval: builtin:addition-eval
reward:
  fn: last_number
rollout: {prompts: 4, samples: 8, max_tokens: 32}
algo: {name: grpo}
train: {steps: 20, lr: 1.0e-5}
eval: {temperature: 0}
