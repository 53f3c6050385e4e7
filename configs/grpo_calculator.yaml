# GRPO teaches SmolLM2-135M-Instruct to call a calculator for six-digit sums, and then to give its result.
output: runs/grpo_calculator
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:long-addition
  eval: builtin:long-addition-eval
  max_prompt_tokens: 192
env: {path: "examples/calculator.py:Calculator", max_turns: 2, turn_tokens: 22}
reward:
  fn: last_number
rollout: {prompts: 4, samples: 8, max_tokens: 72}
algo: {name: grpo}
train: {steps: 6, lr: 1.0e-5}
eval: {temperature: 0}
