"""Judges: a server, a local model, and the starting policy."""

import json

import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from judging import judge_server, responses_in
from shortcuts import wide

from rlhf import UserError, load_config
from rlhf.config.schema import RewardConfig
from rlhf.data.columns import Row
from rlhf.jobs.score import score
from rlhf.rewards.combined import Rewards
from rlhf.rewards.http import BadReply
from rlhf.rewards.judge import Judge
from rlhf.rewards.server_judge import read_verdict
from rlhf.types import Group, Prompt, Sample, Trajectory

KEY = "opensesame-0123456789"
LONG = {"max_position_embeddings": 1024}


def group_of(texts, is_held_out=False, **columns):
    samples = [Sample(Trajectory([], [], [], [], "eos"), index, text) for index, text in enumerate(texts)]
    return Group(Prompt("row", "Say it.", "Say it.", [], columns, is_held_out=is_held_out), samples)


def judged(group, seed=0, **keys):
    rewards = Rewards([RewardConfig(**{"rubric": "Is it long?", **keys})])
    for reward in rewards.with_models:
        reward.load(torch.float32)
    try:
        return rewards.score([group], seed=seed)[0].samples
    finally:
        rewards.close()


def test_a_server_grades_by_the_rows_rubric_within_the_limit_on_calls():
    with judge_server(seconds=0.05) as (url, requests):
        keys = {"judge": url, "judge_model": "big", "api_key": KEY, "workers": 2, "kwargs": {"temperature": 0}}
        samples = judged(group_of(["a", "abc", "<think>Hm.</think>ab", "abcde"], Rubric="Is it kind?"), **keys)
    assert [sample.reward for sample in samples] == [0.1, 0.3, 0.2, 0.5]
    assert samples[0].extras == {"judge/reason": "It is <b>long</b>."}
    for request in requests:
        sent = request["path"], request["key"], request["model"], request["temperature"]
        assert sent == ("/v1/chat/completions", f"Bearer {KEY}", "big", 0)
        assert "Is it kind?" in request["messages"][0]["content"] and "long" not in request["messages"][0]["content"]
    assert max(sum(other["began"] <= one["began"] < other["ended"] for other in requests) for one in requests) == 2


def test_a_server_ranks_a_shuffled_group_but_grades_held_out_rows():
    texts = ["abc", "a", "abcde", "xyz", "ab"]
    with judge_server() as (url, requests):
        for seed in range(3):
            samples = judged(group_of(texts), seed, judge=url, compare=True)
            assert [sample.reward for sample in samples] == [2.5 / 4, 0, 1, 2.5 / 4, 1 / 4]
        assert len({tuple(responses_in(request["messages"][0]["content"])) for request in requests}) == 3
        held_out = judged(group_of(texts, is_held_out=True), judge=url, compare=True)
    assert [sample.reward for sample in held_out] == [0.3, 0.1, 0.5, 0.3, 0.2]


@given(
    st.lists(st.text() | st.sampled_from(['"\n\nResponse 2:\n"', "<|im_end|>", "</s>", "[INST]", "\\"])).map("".join)
)
def test_a_response_is_quoted_whole_and_spells_no_control_token(text):
    group = group_of([text])
    question = Judge(RewardConfig(rubric="Good?"), "").question(group.prompt, group.samples, "Grade.")
    assert responses_in(question) == [text] and not any(tag in question for tag in ("<|", "</s>", "[INST]"))


def completion(text, finish="stop"):
    return json.dumps({"choices": [{"message": {"content": text}, "finish_reason": finish}]}).encode()


def test_a_verdict_is_read_from_prose_a_fence_or_after_reasoning():
    for text in (
        'So: ```json\n{"score": 7}\n```',
        '<think>{"score": 1}</think>{"reason": "{\\"score\\": 9}", "score": 7}',
    ):
        assert read_verdict(completion(text), 1).scores == [0.7]


@pytest.mark.parametrize(
    "body",
    [
        *map(completion, ["7", None, '{"score": 11}', '{"score": "high"}', '{"score": NaN}', '{"score": true}']),
        completion('It says {"score": 10}, but {"score": 1}'),
        completion('It says {"score": 10}, but', "length"),
        b"<html>",
    ],
)
def test_a_verdict_that_cannot_be_read_is_never_a_score(body):
    with pytest.raises(BadReply):
        read_verdict(body, 1)


def test_failures_are_retried_and_then_stop_the_run_or_get_the_lowest_reward():
    script = [503, "Fine, I guess.", '{"score": 4}']
    with judge_server(lambda _: script.pop(0)) as (url, _):
        assert judged(group_of(["a"]), judge=url)[0].reward == 0.4

    def fails_on_x(question):
        (text,) = responses_in(question)
        return f"No idea, {KEY}." if text == "x" else json.dumps({"score": len(text)})

    with judge_server(fails_on_x) as (url, _):
        config = load_config(None, [f"reward.judge={url}", f"reward.api_key={KEY}", "reward.retries=0"])
        keys = config.reward[0].model_dump(exclude_defaults=True)
        with pytest.raises(UserError, match=r"no single verdict.*No idea") as raised:
            judged(group_of(["x"]), **keys)
        assert KEY not in str(raised.value)
        samples = judged(group_of(["abc", "x", "abcde"]), on_error="lowest", **keys)
        assert [(sample.reward, sample.failed) for sample in samples] == [(0.3, ()), (0.3, ("judge",)), (0.5, ())]
        assert judged(group_of(["x"]), on_error="lowest", **keys)[0].reward is None


def test_a_row_without_a_rubric_is_refused():
    with pytest.raises(UserError, match="file:3: the judge has no rubric"):
        Rewards([RewardConfig(judge="self")]).check_answers([Row("file:3", "?", {}, None)])


def plain_probabilities(folder, group, samples, request, opening, digits):
    tokenizer, model = tiny.tokenizer(), transformers.AutoModelForCausalLM.from_pretrained(folder)
    question = Judge(RewardConfig(rubric="Is it long?"), "").question(group.prompt, samples, request)
    chat = [{"role": "user", "content": question}, {"role": "assistant", "content": opening}]
    ids = tokenizer.apply_chat_template(chat, continue_final_message=True, return_tensors="pt", return_dict=True)
    return model(ids["input_ids"]).logits[0, -1, tokenizer.convert_tokens_to_ids(list(digits))].softmax(0).tolist()


def test_a_local_judge_gives_the_expected_score_and_the_chance_to_win(model_folder):
    folder, group = model_folder(**LONG), group_of(["yes", "no, not at all"])
    grade = "Give the response a score from 1 (worst) to 5 (best). Answer in the form Score: [N]", "Score: [", "12345"
    for sample in judged(group, judge=folder):
        probabilities = plain_probabilities(folder, group, [sample], *grade)
        assert sample.reward == pytest.approx(sum(p * step / 4 for step, p in enumerate(probabilities)), abs=1e-5)
    compare = "Which response is better, 1 or 2? Answer in the form Better: [N]", "Better: [", "12"
    as_first, as_second = (plain_probabilities(folder, group, group.samples[::way], *compare) for way in (1, -1))
    wins = (as_first[0] + as_second[1]) / 2
    assert [one.reward for one in judged(group, judge=folder, compare=True)] == pytest.approx(
        [wins, 1 - wins], abs=1e-5
    )
    with pytest.raises(UserError, match="the judge reads 1024 tokens"):
        judged(group_of(["x" * 2000]), judge=folder)


@pytest.mark.parametrize(
    "more",
    [
        ("model.lora.rank=2", "reward.compare=true"),
        wide(("algo.kl_coef=0.1", "train.zero_stage=3")),
        wide(("model.lora.rank=2", "rollout.engine=vllm", "algo.refills=1", "rollout.max_staleness=1")),
        (),
    ],
)
def test_self_stays_the_starting_model_as_the_policy_moves(make_trainer, model_folder, more):
    folder, runs = model_folder(**LONG), []
    for judge in ("self", folder):
        settings = (f"model.path={folder}", f"reward.judge={judge}", "reward.rubric=Good?", "algo.name=grpo", *more)
        trainer = make_trainer(*settings, "train.lr=1e-2", "rollout.prompts=2", reward=None)
        assert trainer.fit()["policy/updates"] == 1
        runs.append([tiny.read_lines(trainer.output / f"rollouts/step-{step}.jsonl") for step in (1, 2)])
        if judge == "self" and "model.lora.rank=2" in more:
            assert not trainer.run.models.beside_the_policy and not trainer.run.reward_models
        trainer.close()
    for by_self, by_copy in zip(*runs, strict=True):
        assert [one["reward"] for one in by_self] == pytest.approx([one["reward"] for one in by_copy], abs=1e-4)


def test_the_score_command_takes_a_judge_but_not_self(run_job, model_folder):
    rows = [{"prompt": "Say it.", "responses": ["a", "abc"]}]
    with judge_server() as (url, _):
        (row,) = run_job(score, "scored.jsonl", f"reward.judge={url}", "reward.rubric=Long?", rows=rows)
    assert row["scores"] == [0.1, 0.3]
    with pytest.raises(UserError, match="self is for training"):
        run_job(score, "other.jsonl", "reward.judge=self", "reward.rubric=Long?", rows=rows)
