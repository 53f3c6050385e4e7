# GRPO teaches a vision-language model to count the dots in pictures that rlhf draws. It runs on two cores.
output: runs/grpo_dots
algo: {name: grpo}
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  # One tile of 256 pixels, and so 16 tokens, for each picture. The model's own settings would make 17 tiles of 512.
  processor_kwargs:
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
data: {train: "builtin:dots", eval: "builtin:dots-eval"}
reward: {fn: last_number}
# vLLM takes this model's tiles only at 512 pixels.
rollout: {engine: hf, prompts: 8, samples: 16, max_tokens: 3}
train: {steps: 24, lr: 2.0e-5, schedule: linear, warmup: 2}
eval: {temperature: 0}
