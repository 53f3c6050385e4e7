# GRPO teaches SmolLM2-135M-Instruct to answer two-digit sums within 16 tokens.
output: runs/grpo_addition
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:addition
  eval: builtin:addition-eval
reward:
  fn: last_number
# Once the format is learnt, most groups are all right or all wrong. Sampling hot, among few tokens, splits more of them.
rollout: {prompts: 8, samples: 4, max_tokens: 16, temperature: 1.6, top_k: 8}
algo: {name: grpo}
train: {steps: 60, lr: 2.0e-5, schedule: linear}
eval: {temperature: 0}
