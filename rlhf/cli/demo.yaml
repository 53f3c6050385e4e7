# What `rlhf ppo` runs with no arguments: a shortened sentiment recipe that a laptop finishes in minutes.
model:
  path: distilbert/distilgpt2
data:
  train: builtin:reviews
  eval: builtin:reviews-eval
reward:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  label: POSITIVE
rollout: {prompts: 32, max_tokens: 16}
algo: {name: ppo, kl_coef: 0.016}
train: {steps: 20, lr: 6.0e-5, minibatches: 2}
