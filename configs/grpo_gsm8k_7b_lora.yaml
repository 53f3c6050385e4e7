# GRPO on GSM8K, for one GPU of 24 GB or more. Not yet run at full size.
#   rlhf plan configs/grpo_gsm8k_7b_lora.yaml --gpus 1 --gpu-memory 24
output: runs/grpo_gsm8k_7b_lora
model:
  path: Qwen/Qwen2.5-7B-Instruct
  lora: {rank: 32}
data:
  train: openai/gsm8k:main
  eval: openai/gsm8k:main@test
  chat: true
  max_prompt_tokens: 512
reward:
  fn: gsm8k
rollout: {prompts: 32, samples: 8, max_tokens: 512}
algo: {name: grpo}
train: {steps: 200, lr: 1.0e-5, warmup: 5}
eval: {every: 20, temperature: 0}
