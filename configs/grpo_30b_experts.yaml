# GRPO on all the weights of a mixture of experts, for two nodes of eight 80 GB GPUs. Not yet run at full size.
#   rlhf plan configs/grpo_30b_experts.yaml --gpus 16 --gpu-memory 80
output: runs/grpo_30b_experts
model:
  path: Qwen/Qwen3-30B-A3B
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k@train[:20000]  # the set repeats its problems
reward:
  fn: math
rollout: {prompts: 128, samples: 8, max_tokens: 8192, tensor_parallel: 4}
algo: {name: grpo}
train: {steps: 300, lr: 1.0e-6, warmup: 10, expert_parallel: auto}
checkpoint: {every: 10, older: delete}
