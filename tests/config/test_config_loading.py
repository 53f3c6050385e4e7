"""Config files, overrides, and the order in which they apply."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import ROOT

from rlhf import UserError, load_config
from rlhf.config.datasets import all_sets
from rlhf.data.columns import load_rows

MINIMAL = {"model": {"path": "m"}, "data": {"train": "d.jsonl"}}


@pytest.mark.parametrize(
    "path", [*sorted(ROOT.glob("configs/*.yaml")), ROOT / "rlhf/cli/demo.yaml"], ids=lambda p: p.name
)
def test_every_recipe_loads_with_its_data(path):
    config = load_config(path)
    built_in = [source for dataset in all_sets(config) for source in dataset.paths if source.startswith("builtin:")]
    assert all(dataset.reward or dataset.env.agent for dataset in all_sets(config))
    assert load_rows(built_in, config.data, needs_answer=False) or "full size" in path.read_text()


def test_overrides_as_people_type_them():
    words = ["+train.lr=1e-6", "--seed=3", "wandb.mode=off", "output=my runs/a=b: c", "wandb.name=007"]
    words += ["rollout.offload=off", "data.train=[a.csv,b.csv]", "rollout.stop=###"]
    config = load_config(MINIMAL, [*words, "rollout.vllm.enforce_eager=true", "train.zero_stage=2"])
    assert (config.train.lr, config.seed, config.wandb.mode) == (1e-6, 3, "disabled")
    assert (config.output, config.wandb.name, config.rollout.offload) == ("my runs/a=b: c", "007", False)
    assert (config.data.train, config.rollout.stop) == (("a.csv", "b.csv"), ("###",))
    assert (config.rollout.vllm, config.train.zero_stage) == ({"enforce_eager": True}, 2)


@given(st.text("ab /=:#,.-0é[{", min_size=1))
def test_a_path_stays_as_typed(path):
    assert load_config(MINIMAL, [f"model.path={path}"]).model.path == path


def test_later_sources_win_and_defaults_follow_the_algorithm(tmp_path):
    (tmp_path / "a.yaml").write_text("reward: {fn: exact}\ntrain:\n  lr: 3e-5\n  steps: 7\neval:\n")
    (tmp_path / "b.yaml").write_text("reward: [{fn: gsm8k}, {model: rm}]\ntrain: {steps: 9}\nalgo: {name: grpo}\n")
    config = load_config([MINIMAL, tmp_path / "a.yaml", tmp_path / "b.yaml"], ["reward.1.weight=0.5"])
    assert (config.train.lr, config.train.steps, config.rollout.samples) == (3e-5, 9, 8)
    assert [(source.fn, source.weight) for source in config.reward] == [("gsm8k", 1), (None, 0.5)]


def test_an_override_moves_between_one_reward_and_several():
    one, several = "reward={fn: math}", "reward=[{fn: exact}, {fn: length}]"
    assert [source.fn for source in load_config(MINIMAL, [one, several]).reward] == ["exact", "length"]
    assert [source.fn for source in load_config(MINIMAL, [several, one]).reward] == ["math"]
    with pytest.raises(UserError, match=r"reward is a list.* reward\.0\.fn"):
        load_config(MINIMAL, [several, "reward.fn=math"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {steps: 1", "not valid YAML"),
        ("seed: 1\nseed: 2", "duplicate key"),
        ("- a", "mapping"),
        ("train.steps: 3", "nested keys"),
        ("trainer: {steps: 3}", "Did you mean 'train.steps'"),
        ("model: gpt2", "model.path"),
    ],
)
def test_a_broken_config_file_is_named(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config([MINIMAL, tmp_path / "c.yaml"])


def test_an_unused_key_in_a_file_is_refused_at_its_default_too_unless_the_file_is_a_runs_own():
    with pytest.raises(UserError, match=r"algo\.beta is not used by grpo. Did you mean 'algo\.kl_coef'"):
        load_config({"algo": {"name": "grpo", "beta": 0.1}})
    config = load_config({"algo": {"name": "reward-model"}})
    assert load_config(config.model_dump(mode="json")).algo.name == "reward_model"
