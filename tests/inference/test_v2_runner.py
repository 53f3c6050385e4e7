"""Training through vLLM's V2 model runner, which GPUs take, with its own sampler and its recordings for replay."""

import json
import pickle

import families
import numpy
import pytest
import tiny
import torch
import transformers
from processes import ROOT, ranks, run

REPLAYS = ("algo.replay_experts=true", "algo.replay_mask=true", "rollout.top_p=0.6", "rollout.temperature=0.7")


@pytest.fixture
def on_v2(settings_for, tmp_path):
    """Takes each run's settings, and gives for each its folder and what every rank saw."""

    def done(*runs, launcher=()):
        common = ("algo.name=grpo", "rollout.engine=vllm", "rollout.prompts=2", "rollout.samples=2", "train.lr=3e-3")
        outputs = [tmp_path / f"v2-{number}" for number in range(len(runs))]
        words = [settings_for(*common, *own, f"output={output}") for own, output in zip(runs, outputs, strict=True)]
        (tmp_path / "runs.json").write_text(json.dumps(words))
        run(*launcher, ROOT / "tests/v2_runner.py", ROOT / "tests/recorded_runs.py", tmp_path / "runs.json")
        seen = [[pickle.loads(path.read_bytes()) for path in sorted(each.glob("seen-*"))] for each in outputs]
        assert all(of_rank["is_v2"] and len(of_rank["untruncated"]) == 1 for of_run in seen for of_rank in of_run)
        return list(zip(outputs, seen, strict=True))

    return done


@torch.no_grad()
def assert_recorded_what_the_model_does(folder, trajectories):
    """Against transformers' plain pass: each token's experts, and the nucleus that each action was drawn from."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert trajectories
    for each in trajectories:
        output = model(torch.tensor([each.prompt_ids + each.response_ids[:-1]]), output_router_logits=True)
        experts = torch.stack([logits.topk(2).indices.sort().values for logits in output.router_logits], dim=1)
        assert numpy.array_equal(numpy.sort(each.experts), experts)
        for logits, kept in zip(output.logits[0, len(each.prompt_ids) - 1 :], each.sampling_masks, strict=True):
            probabilities, ids = (logits / 0.7).softmax(-1).sort(descending=True)
            assert sorted(ids[probabilities.cumsum(0) - probabilities < 0.6].tolist()) == kept.tolist()


def largest(output, key):
    return max(step[key] for step in tiny.read_lines(output / "metrics.jsonl"))


@pytest.mark.wide
def test_both_replays_and_an_adapter(on_v2, tmp_path):
    mixtral = families.save("mixtral", tmp_path / "mixtral")
    held_out = tiny.write_lines(tmp_path / "held-out.jsonl", [{"prompt": "Why"}])
    greedy_evaluation = (f"data.eval={held_out}", "eval.temperature=0", "eval.max_tokens=3")
    stale = ("rollout.max_staleness=2", "train.steps=3", "rollout.max_tokens=16")
    (replayed, (seen,)), (adapted, _) = on_v2(
        (f"model.path={mixtral}", *REPLAYS, *greedy_evaluation, *stale),
        ("model.lora.rank=4", "train.lr=2e-2", "rollout.max_tokens=5", *tiny.RUNTIME_ADAPTER),
    )
    assert_recorded_what_the_model_does(mixtral, seen["steps"][0])
    later = [each for step in seen["steps"][1:] for each in step]
    assert any(len(set(each.versions)) > 1 for each in later)  # a pause kept its tokens
    assert all(
        len(each.sampling_masks) == len(each.experts) + 1 - len(each.prompt_ids) == each.action_count for each in later
    )
    trained = transformers.AutoModelForCausalLM.from_pretrained(replayed / "final")
    assert seen["greedy"] == tiny.greedy(trained, tiny.tokenizer(), tiny.PROMPTS[:2], tokens=4)
    assert largest(replayed, "sync/logprob_gap") < 1e-4
    assert largest(adapted, "sync/logprob_gap") < (0.03 if tiny.ON_GPU else 1e-4)


@pytest.mark.wide
@pytest.mark.ranks(2)
def test_every_rank_of_a_tensor_parallel_engine_gets_the_recordings(on_v2, tmp_path):
    mixtral = families.save("mixtral", tmp_path / "mixtral")
    settings = (f"model.path={mixtral}", *REPLAYS, "rollout.tensor_parallel=2", "train.zero_stage=3")
    ((output, seen),) = on_v2(settings, launcher=ranks(2))
    for of_rank in seen:
        assert_recorded_what_the_model_does(mixtral, of_rank["steps"][0])
    assert len(seen) == 2 and largest(output, "sync/experts_differ") == 0 and largest(output, "sync/logprob_gap") < 1e-4
