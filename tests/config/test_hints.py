"""An unknown key is answered with the key of the same meaning, or with none."""

import pytest

from rlhf import UserError, load_config
from rlhf.config import hints
from rlhf.config.keys import leaf_keys


def message(*words):
    with pytest.raises(UserError, match="Unknown key") as refusal:
        load_config(None, ["algo.name=ppo", *words])
    return str(refusal.value)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("trainer.total_epochs", "data.epochs"),
        ("trainer.critic_warmup", "critic.warmup"),
        ("trainer.test_freq", "eval.every"),
        ("actor_rollout_ref.model.path", "model.path"),
        ("actor_rollout_ref.actor.optim.lr", "train.lr"),
        ("actor_rollout_ref.rollout.val_kwargs.n", "eval.samples"),
        ("critic.optim.lr", "critic.lr"),
        ("critic.learning_rate", "critic.lr"),
        ("data.max_prompt_length", "data.max_prompt_tokens"),
        ("loss_type", "algo.aggregation"),
        ("train.beta", "algo.kl_coef"),
        ("rollout.temprature", "rollout.temperature"),
        ("rolout.max_token", "rollout.max_tokens"),
        ("trian.lr", "train.lr"),
        ("trainer.epochs", "data.epochs"),
        ("model.top_p", "rollout.top_p"),
    ],
)
def test_the_hint_has_the_same_meaning(theirs, ours):
    assert f"Did you mean '{ours}'?" in message(f"{theirs}=1")


@pytest.mark.parametrize(
    "key",
    [
        *("model.load_in_4bit", "rollout.min_tokens", "rollout.min_p", "logging_steps", "critic.ppo_epochs"),
        *("actor_rollout_ref.ref.strategy", "trainer.val_before_train", "per_device_train_batch_size", "eval.steps"),
        *("rollout.mode", "data.path", "model.name"),
    ],
)
def test_a_key_that_only_looks_like_ours_gets_no_guess(key):
    assert "Did you mean" not in message(f"{key}=1")


def test_hints_follow_the_method_and_cover_each_key_of_a_section():
    assert "'data.epochs'" in message("algo.name=sft", "trainer.total_epochs=1")
    assert "'algo.loss'" in message("algo.name=dpo", "loss_type=ipo")
    both = message("trainer.save_freq=1", "trainer.project_name=a")
    assert "'checkpoint.every'" in both and "'wandb.project'" in both


def test_every_hint_names_a_key():
    named = {key for key in hints._OURS.values() if not key.startswith("rollout.vllm.")}  # noqa: SLF001
    assert named <= set(leaf_keys())
