# GRPO teaches SmolLM2-135M-Instruct to answer two-digit sums within 16 tokens.
output: runs/grpo_addition
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:addition
  eval: builtin:addition-eval
reward:
  fn: last_number
rollout: {prompts: 8, samples: 4, max_tokens: 16}
algo: {name: grpo}
train: {steps: 60, lr: 2.0e-5, schedule: linear}
eval: {temperature: 0}
