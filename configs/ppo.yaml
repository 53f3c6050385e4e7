# A starting point for PPO in its classic form: a reward model, a critic of its own, and an adaptive KL penalty.
model:
  path: distilbert/distilgpt2
critic:
  path: distilbert/distilgpt2
  warmup: 2
data:
  train: builtin:reviews
  eval: builtin:reviews-eval
reward:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  label: POSITIVE
rollout: {prompts: 32, max_tokens: 24}
algo: {name: ppo, kl_coef: 0.02, kl_target: 6, kl_horizon: 500}
train: {steps: 20, lr: 3.0e-5, minibatches: 2}
