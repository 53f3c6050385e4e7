# PPO teaches distilgpt2 to continue the opening of a film review in a positive way.
output: runs/ppo_sentiment
model:
  path: distilbert/distilgpt2
data:
  train: builtin:reviews
  eval: builtin:reviews-eval
reward:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  label: POSITIVE
rollout: {prompts: 64, samples: 1, max_tokens: 24}
algo: {name: ppo, kl_coef: 0.012}
train: {steps: 32, lr: 6.0e-5, minibatches: 2}
