#!/usr/bin/env bash
# SFT, preference pairs, a reward model, PPO and DPO, on two cores. benchmarks/README.md has its results.
# Run it again, and it goes on where it stopped.
set -euo pipefail
HERE=$(dirname "$0")
OUT=${OUT:-runs/pipeline}
MODEL=${MODEL:-distilbert/distilgpt2}
SCORER=${SCORER:-distilbert/distilbert-base-uncased-finetuned-sst-2-english}
PROMPTS=${PROMPTS:-384}
STEPS=${STEPS:-20}

python "$HERE/reviews.py" "$OUT" "$PROMPTS"

rlhf sft model.path="$MODEL" data.train="$OUT/reviews.jsonl" output="$OUT/sft" \
    data.epochs=1 train.lr=3e-5

rlhf generate model.path="$OUT/sft/final" data.input="$OUT/prompts.jsonl" output="$OUT/samples.jsonl" \
    rollout.samples=3 rollout.max_tokens=16 rollout.engine=hf

rlhf score data.input="$OUT/samples.jsonl" output="$OUT/pairs.jsonl" \
    reward.model="$SCORER" reward.label=POSITIVE score.write=pairs

rlhf reward-model model.path="$OUT/sft/final" data.train="$OUT/pairs.jsonl" output="$OUT/reward-model" \
    data.epochs=1 train.batch_size=16 train.lr=5e-5 train.schedule=linear

rlhf ppo model.path="$OUT/sft/final" data.train="$OUT/prompts.jsonl" output="$OUT/ppo" \
    reward.model="$OUT/reward-model/final" algo.kl_coef=0.05 rollout.prompts=32 rollout.max_tokens=16 \
    rollout.engine=hf train.steps="$STEPS" train.lr=3e-5 checkpoint.every=4 checkpoint.keep=1

rlhf dpo model.path="$OUT/sft/final" data.train="$OUT/pairs.jsonl" output="$OUT/dpo" \
    train.steps="$STEPS" train.batch_size=16 train.lr=3e-5 checkpoint.every=4 checkpoint.keep=1

python "$HERE/judge.py" "$OUT" "$SCORER"
