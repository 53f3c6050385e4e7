# PPO against a reward model, for eight GPUs of 80 GB. Not yet run at full size.
#   rlhf plan configs/ppo_reward_model.yaml --gpus 8 --gpu-memory 80
output: runs/ppo_reward_model
model:
  path: Qwen/Qwen2.5-7B-Instruct
critic: {path: Qwen/Qwen2.5-7B-Instruct, lr: 5.0e-6, warmup: 10}
data:
  train: trl-lib/ultrafeedback-prompt
  eval: trl-lib/ultrafeedback-prompt@test
reward:
  model: Skywork/Skywork-Reward-V2-Qwen3-1.7B
rollout: {prompts: 256, max_tokens: 1024}
algo: {name: ppo, kl_coef: 0.02}
train: {steps: 200, lr: 1.0e-6, minibatches: 2}
eval: {every: 25}
