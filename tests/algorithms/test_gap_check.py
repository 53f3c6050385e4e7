"""The comparison of the engine's log-probabilities with the trainer's, before each update."""

import pytest
import torch
from processes import ranks, run

from rlhf import SyncError
from rlhf.inference.vllm_sync import WeightSync


@pytest.mark.ranks(2)
@pytest.mark.wide
def test_each_replica_is_checked_by_itself(settings_for):
    printed = run(*ranks(2), "tests/stale_replica.py", *settings_for("algo.name=grpo", "reward.isolate=false"))
    assert printed.count("at step 1 on replica 1") == 2


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_the_gap_stops_the_run_before_the_update(make_trainer, monkeypatch, algorithm):
    trainer = make_trainer("rollout.engine=vllm", f"algo.name={algorithm}", "train.steps=3")
    push, after_first = WeightSync.push, {}

    def only_the_first(self, *args, **kwargs):
        after_first.update({name: tensor.clone() for name, tensor in trainer.model.state_dict().items()})
        if trainer.step == 0:
            push(self, *args, **kwargs)

    monkeypatch.setattr(WeightSync, "push", only_the_first)
    with pytest.raises(SyncError, match=r"at step 2.*rollout.max_logprob_gap"):
        trainer.fit()
    torch.testing.assert_close(trainer.model.state_dict(), after_first, rtol=0, atol=0)


def test_the_gap_is_measured_when_every_group_is_flat(make_trainer, capsys):
    trainer = make_trainer(
        "rollout.engine=vllm", "algo.name=grpo", reward=lambda completions: [0.35] * len(completions)
    )
    metrics = trainer.fit()
    assert (metrics["reward/flat_groups"], metrics["policy/grad_norm"]) == (1, 0)
    assert 0 < metrics["sync/logprob_gap"] < 1e-4
    assert "all got the same reward" in capsys.readouterr().out
