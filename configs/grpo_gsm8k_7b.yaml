# GRPO on GSM8K, for eight GPUs of 80 GB. Not yet run at full size.
#   rlhf plan configs/grpo_gsm8k_7b.yaml --gpus 8 --gpu-memory 80
output: runs/grpo_gsm8k_7b
model:
  path: Qwen/Qwen2.5-7B-Instruct
data:
  train: openai/gsm8k:main
  eval: openai/gsm8k:main@test
  chat: true
  max_prompt_tokens: 512
reward:
  fn: gsm8k
rollout: {prompts: 128, samples: 8, max_tokens: 512}
algo: {name: grpo}
train: {steps: 200, lr: 1.0e-6, warmup: 5}
eval: {every: 20, temperature: 0}
