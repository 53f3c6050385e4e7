# GRPO teaches SmolLM2-135M-Instruct to call a calculator for six-digit sums, inside a plain `openai` agent.
output: runs/grpo_calculator_agent
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:long-addition
  eval: builtin:long-addition-eval
  max_prompt_tokens: 192
env: {agent: "examples/calculator_agent.py:agent"}
rollout: {prompts: 4, samples: 8, max_tokens: 44}
algo: {name: grpo}
train: {steps: 6, lr: 1.0e-5}
eval: {temperature: 0}
