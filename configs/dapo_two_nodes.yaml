# DAPO on competition maths, for two nodes of eight 80 GB GPUs (examples/slurm.sh). Not yet run at full size.
#   rlhf plan configs/dapo_two_nodes.yaml --gpus 16 --gpu-memory 80
output: runs/dapo_two_nodes
model:
  path: Qwen/Qwen2.5-7B-Instruct
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k@train[:20000]  # the set repeats its problems
reward:
  fn: math
rollout: {prompts: 256, samples: 16, max_tokens: 8192, tensor_parallel: 2}
algo: {name: dapo}
train: {steps: 300, lr: 1.0e-6, warmup: 10, minibatches: 8, weight_decay: 0.1}
checkpoint: {every: 10, older: delete}
