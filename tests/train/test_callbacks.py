"""Callbacks see steps and evaluations, and may edit the weights or end the run."""

import pytest

from rlhf import UserError
from rlhf.distributed.deepspeed_compat import gathered


@pytest.mark.parametrize(
    "layout",
    [
        "rollout.engine=vllm train.zero_stage=2",
        "train.zero_stage=3",
        "train.zero_stage=0 model.dtype=bfloat16",
        pytest.param("rollout.engine=vllm model.lora.rank=2", marks=pytest.mark.wide),
    ],
)
def test_weights_that_a_callback_edits_are_sent_and_stay(make_trainer, layout):
    class Editor:
        def on_evaluation(self, trainer, metrics):
            if trainer.step == 1:
                with gathered([weight], write=True):
                    weight.data.fill_(0.25)

    held_out = ("data.eval=builtin:reviews-eval", "eval.every=1", "eval.max_tokens=1")
    trainer = make_trainer(*layout.split(), *held_out, "train.lr=1e-6", callbacks=[Editor()])
    weight = trainer.model.get_submodule(
        next(n for n, _ in trainer.model.named_modules() if n.endswith(".norm"))
    ).weight
    assert trainer.fit()["sync/logprob_gap"] < (0.05 if "bfloat16" in layout else 1e-4)
    with gathered([weight]):
        assert (weight.float() - 0.25).abs().max() < 1e-2


def test_callbacks_see_steps_and_evaluations_and_may_end_the_run(make_trainer):
    class Early:
        def on_step(self, trainer, metrics):
            seen.append(("step", trainer.step, "reward/mean" in metrics))
            return metrics["step"] == 3

        def on_evaluation(self, trainer, metrics):
            seen.append(("evaluation", trainer.step, "eval/reward" in metrics))

    seen = []
    trainer = make_trainer(
        "train.steps=9", "data.eval=builtin:reviews-eval", "eval.every=2", "eval.max_tokens=1", callbacks=[Early()]
    )
    assert (
        trainer.fit()["step"] == 3
        and (trainer.output / "final").is_dir()
        and (trainer.output / "checkpoint-3").is_dir()
    )
    assert seen == [
        (kind, step, True)
        for kind, step in [
            ("evaluation", 0),
            ("step", 1),
            ("step", 2),
            ("evaluation", 2),
            ("step", 3),
            ("evaluation", 3),
        ]
    ]
    with pytest.raises(UserError, match="on_step or on_evaluation"):
        make_trainer(callbacks=[print])
