"""Judges the pipeline's checkpoints on the held-out prompts, and plots reward against KL: python judge.py FOLDER SCORER

It uses transformers alone, so the figures do not rest on the code that did the training.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from matplotlib.figure import Figure

SAMPLES, MAX_TOKENS = 2, 16
folder, scorer_name = Path(sys.argv[1]), sys.argv[2]
prompts = [json.loads(line)["prompt"] for line in (folder / "held-out.jsonl").read_text().splitlines()] * SAMPLES
tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "sft/final", padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
sft = transformers.AutoModelForCausalLM.from_pretrained(folder / "sft/final")
scorer = transformers.pipeline("text-classification", scorer_name, device="cpu", top_k=None, batch_size=32)
reward_model = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "reward-model/final")
reward_tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "reward-model/final", padding_side="right")


@torch.no_grad()
def judge(policy):
    torch.manual_seed(0)
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": MAX_TOKENS, "pad_token_id": tokenizer.eos_token_id}
    sampled = policy.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    ids, length = sampled.sequences, len(sampled.logits)

    # The KL from the SFT model, over the whole vocabulary, summed through each response's end token.
    mask = torch.nn.functional.pad(inputs.attention_mask, (0, length - 1), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    reference = sft(ids[:, :-1], attention_mask=mask, position_ids=positions, logits_to_keep=length).logits
    logprobs = torch.stack(sampled.logits, dim=1).log_softmax(-1)
    kl = (logprobs.exp() * (logprobs - reference.log_softmax(-1))).sum(-1)
    is_end = (ids[:, -length:] == tokenizer.eos_token_id).int()
    has_ended = (is_end.cumsum(1) - is_end) > 0

    texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
    true = [label["score"] for labels in scorer(texts) for label in labels if label["label"] == "POSITIVE"]
    ended = reward_tokenizer([text + tokenizer.eos_token for text in texts], padding=True, return_tensors="pt")
    return {
        "kl": kl.masked_fill(has_ended, 0).sum(1).mean().item(),
        "true_reward": sum(true) / len(true),
        "model_reward": reward_model(**ended).logits.mean().item(),
        "sample": texts[0],
    }


start, results = {"step": 0, **judge(sft)}, {}
for method in ("ppo", "dpo"):
    checkpoints = {int(path.name.partition("-")[2]): path for path in (folder / method).glob("checkpoint-*")}
    results[method] = [start]
    for step in sorted(checkpoints):
        results[method].append(
            {"step": step, **judge(transformers.AutoModelForCausalLM.from_pretrained(checkpoints[step]))}
        )
    for row in results[method]:
        print(
            "{} step {step:2}: KL {kl:5.2f}, true {true_reward:.3f}, model {model_reward:5.2f}  {sample!r}".format(
                method, **row
            )
        )
(folder / "results.json").write_text(json.dumps(results, indent=1))

figure = Figure(figsize=(9, 3.4), layout="constrained")
titles = {"true_reward": "The true scorer: P(positive)", "model_reward": "The reward model's own score"}
for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
    for method, rows in results.items():
        axes.plot([row["kl"] for row in rows], [row[key] for row in rows], "o-", label=method.upper())
    axes.set(title=title, xlabel="KL from the SFT model, nats a response")
    axes.legend()
figure.savefig(folder / "reward-against-kl.png", dpi=100)
