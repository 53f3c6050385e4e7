# GRPO teaches SmolLM2-135M-Instruct to write functions of one line, which run against their tests in a sandbox.
output: runs/grpo_code
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:functions
  eval: builtin:functions-eval
reward:
  fn: code
  timeout: 3
rollout: {prompts: 8, samples: 4, max_tokens: 48}
algo: {name: grpo}
train: {steps: 16, lr: 2.0e-5}
eval: {temperature: 0}
