# GRPO with samples of up to 128,000 tokens, for eight GPUs of 80 GB. Not yet run at full size.
#   rlhf plan configs/grpo_7b_128k.yaml --gpus 8 --gpu-memory 80
output: runs/grpo_7b_128k
model:
  path: deepseek-ai/DeepSeek-R1-Distill-Qwen-7B
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k@train[:20000]  # the set repeats its problems
  max_prompt_tokens: 2000
reward:
  fn: math
rollout: {prompts: 32, samples: 8, max_tokens: 126000}
algo: {name: grpo}
# Left on auto, the sequences would stay whole, and their activations would wait in host memory.
train: {steps: 200, lr: 1.0e-6, warmup: 5, sequence_parallel: 4}
checkpoint: {every: 5, older: delete}
