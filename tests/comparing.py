"""Whether two runs, or two gradients, are the same."""

import pytest
import tiny
import torch

COMMON = ("algo.kl_coef=0.1", "train.micro_batch_tokens=40")  # with 3 prompts, which neither 2 nor 4 ranks divide


def assert_same_steps(folder, expected):
    def samples(each):
        return [(row["row"], row["response"]) for row in tiny.read_lines(each / "rollouts/step-1.jsonl")]

    assert samples(folder) == samples(expected), folder
    for ours, theirs in zip(*(tiny.read_lines(each / "metrics.jsonl") for each in (folder, expected)), strict=True):
        assert ours["sync/logprob_gap"] < 1e-4
        for key in ("reward/mean", "policy/grad_norm", "value/grad_norm", "policy/entropy", "response/tokens_mean"):
            assert ours.get(key, 0) == pytest.approx(theirs.get(key, 0), rel=1e-3), (folder, ours["step"], key)


def outcome(folder):
    rows = tiny.read_lines(folder / "metrics.jsonl")
    metrics = [{key: value for key, value in row.items() if not key.startswith(("time/", "memory/"))} for row in rows]
    return metrics, next(folder.glob("final/*.safetensors")).read_bytes()


def assert_same_gradient(actual, model, prefix="model.", atol=2e-6):
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(actual[prefix + name], parameter.grad, rtol=1e-3, atol=atol)
