# One run on four tasks: sums, code in a sandbox, advice that the starting model judges, and facts from an MCP tool.
# The sets are tiny, and show the form. It needs the mcp extra.
output: runs/grpo_mixed
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16}
data:
  chat: true
  train:
    sums: {path: "builtin:addition", reward: {fn: last_number}, weight: 2}
    code: {path: examples/mixed/problems.jsonl, reward: {fn: code}}
    advice: {path: examples/mixed/advice.jsonl, reward: {judge: self, rubric: "Is it kind, and practical?"}}
    facts: {path: examples/mixed/facts.jsonl, reward: {fn: exact}, env: {mcp: python examples/mixed/facts_server.py}}
  eval:
    sums: builtin:addition-eval
rollout: {prompts: 5, samples: 4, max_tokens: 64}
algo: {name: grpo}
train: {steps: 10, lr: 3.0e-4}
eval: {temperature: 0, max_tokens: 16}
