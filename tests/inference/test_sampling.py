"""Drawing tokens, and where a response ends."""

import pytest
import tiny
import torch
from watching import record_batches

from rlhf.inference.draw import draw


def generators(count):
    return [torch.Generator().manual_seed(seed) for seed in range(count)]


def test_tokens_come_as_often_as_their_probabilities_say():
    probabilities, count = torch.zeros(600), 10_000
    probabilities[[0, 7, 255, 256, 599]] = torch.tensor([0.4, 0.1, 0.02, 0.3, 0.18])
    shares = draw(probabilities.expand(count, -1), generators(count)).bincount(minlength=600) / count
    assert ((shares - probabilities).abs() <= 4 * (probabilities / count).sqrt()).all()


def test_a_draw_depends_neither_on_the_other_rows_nor_on_rounding():
    torch.manual_seed(0)
    logits = torch.randn(100, 50_000)
    drawn = draw(logits.softmax(-1), generators(100))
    logits[:, :25_000] += 1e-4
    assert torch.equal(draw(logits[:60].softmax(-1), generators(60)), drawn[:60])


def test_on_vllm_samples_do_not_depend_on_how_prompts_are_chunked(make_trainer):
    answers = []
    for options in ((), ("rollout.vllm.max_num_batched_tokens=12", "rollout.vllm.max_num_seqs=5")):
        trainer = make_trainer("rollout.engine=vllm", "train.steps=1", *options)
        assert trainer.fit()["sync/logprob_gap"] < 1e-4
        answers.append([row["response"] for row in tiny.read_lines(trainer.output / "rollouts/step-1.jsonl")])
    assert answers[0] == answers[1] and len(set(answers[0])) > 6


@pytest.mark.parametrize("engine", ["vllm", "hf"])
def test_ids_past_the_tokenizer_two_ends_and_a_stop_string_are_trained_as_sampled(make_trainer, engine):
    trainer = make_trainer(f"rollout.engine={engine}", "rollout.samples=32", "rollout.stop=[e,t,o]", "train.steps=1")
    batches = record_batches(trainer)
    assert trainer.fit()["sync/logprob_gap"] < 1e-4  # which a text that was encoded again could not meet
    seen = [sample for group in batches[0].groups for sample in group.samples]
    assert any(max(sample.trajectory.response_ids) >= len(trainer.tokenizer) for sample in seen)
    assert len({s.trajectory.response_ids[-1] for s in seen if s.trajectory.finish == "eos"}) > 1
    stopped = [sample for sample in seen if sample.trajectory.finish == "stop"]
    assert stopped and all(s.raw_text[-1] in "eto" and not set("eto") & set(s.text) for s in stopped)
