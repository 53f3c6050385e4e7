"""Rows for sft, reward-model and dpo, and their losses by plain formulas on a model's own forward pass."""

import tiny
import torch
from torch.nn.functional import logsigmoid

PROMPTS = [*tiny.PROMPTS, "Why?"]
REPLIES = [" there was a fox", " 4", " high that spring, and higher still", " is long", " Because"]
COMPLETIONS = [{"prompt": prompt, "completion": reply} for prompt, reply in zip(PROMPTS, REPLIES, strict=True)]
PAIRS = [
    {"prompt": prompt, "chosen": REPLIES[at], "rejected": REPLIES[at - 1], "margin": at / 4}
    for at, prompt in enumerate(PROMPTS)
]


def settings(method, folder, tmp_path, *more, rows=None):
    rows = rows or (COMPLETIONS if method == "sft" else PAIRS)
    data = tiny.write_lines(tmp_path / f"rows-{len(list(tmp_path.glob('rows-*')))}.jsonl", rows)
    common = ["model.dtype=float32", "wandb.mode=disabled", "train.steps=2", "train.lr=1e-3", "train.batch_size=5"]
    output = tmp_path / f"of-{data.rpartition('-')[2].removesuffix('.jsonl')}"
    return [f"algo.name={method}", f"model.path={folder}", f"data.train={data}", f"output={output}", *common, *more]


def token_logprobs(model, prompt, reply):
    before, ids = tiny.tokenizer().encode(prompt), [*tiny.tokenizer().encode(prompt + reply), tiny.EOS]
    logprobs = model(tiny.ids([ids])).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    return logprobs[len(before) - 1 :]


def sft_loss(model):
    return -torch.cat([token_logprobs(model, row["prompt"], row["completion"]) for row in COMPLETIONS]).mean()


def reward_of(model, text):
    return model(tiny.ids([[*tiny.tokenizer().encode(text), tiny.EOS]])).logits[0, 0]


def reward_model_loss(model):
    model.config.pad_token_id = tiny.EOS
    losses = []
    for row in PAIRS:
        chosen, rejected = (reward_of(model, row["prompt"] + row[side]) for side in ("chosen", "rejected"))
        losses.append(-logsigmoid(chosen - rejected - row["margin"]))
    return torch.stack(losses).mean()


def dpo_loss(model, reference, beta, kind):
    losses = []
    for row in PAIRS:
        chosen, rejected = (
            token_logprobs(model, row["prompt"], row[side])
            - token_logprobs(reference, row["prompt"], row[side]).detach()
            for side in ("chosen", "rejected")
        )
        if kind == "ipo":
            losses.append((chosen.mean() - rejected.mean() - 1 / (2 * beta)) ** 2)
        else:
            losses.append(-logsigmoid(beta * (chosen.sum() - rejected.sum())))
    return torch.stack(losses).mean()


def loss_without_a_reference(model, beta, kind):
    losses = []
    for row in PAIRS:
        chosen, rejected = (token_logprobs(model, row["prompt"], row[side]).mean() for side in ("chosen", "rejected"))
        odds_ratio = chosen.exp() / (1 - chosen.exp()) / (rejected.exp() / (1 - rejected.exp()))
        orpo = -chosen - beta * logsigmoid(odds_ratio.log())
        losses.append(orpo if kind == "orpo" else -logsigmoid(beta * (chosen - rejected) - 0.5))
    return torch.stack(losses).mean()


def teacher_kl(model, teacher, trajectories, temperature=1.0):
    kls = []
    for each in trajectories:
        ids, start = tiny.ids([each.prompt_ids + each.response_ids]), len(each.prompt_ids) - 1
        own, teachers = (
            torch.distributions.Categorical(logits=m(ids).logits[0, start:-1] / temperature) for m in (model, teacher)
        )
        kls.append(torch.distributions.kl_divergence(own, teachers))
    return torch.cat(kls).mean()
