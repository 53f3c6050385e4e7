"""`rlhf translate`: the config for another library's arguments means what they do."""

import dataclasses

import pytest
import yaml

from rlhf import UserError, load_config
from rlhf.cli.main import main
from rlhf.config import translate
from rlhf.config.keys import leaf_keys

VERL = """python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo data.train_files=['a.parquet','b.parquet']
data.val_files=test.parquet data.train_batch_size=512 data.max_response_length=1024 actor_rollout_ref.model.path=org/m
actor_rollout_ref.actor.optim.lr=2e-6 actor_rollout_ref.actor.ppo_mini_batch_size=128 actor_rollout_ref.rollout.n=5
actor_rollout_ref.actor.use_kl_loss=True actor_rollout_ref.actor.kl_loss_coef=0.01 algorithm.use_kl_in_reward=False
actor_rollout_ref.actor.kl_loss_type=low_var_kl actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=40
+trainer.unknown=1 trainer.logger=["console","mlflow"] trainer.critic_warmup=0 trainer.save_freq=-1 trainer.test_freq=5
trainer.total_epochs=15 actor_rollout_ref.rollout.name=sglang custom_reward_function.path=r.py"""
TRL = """accelerate launch --num_processes 2 trl/scripts/grpo.py --model_name_or_path org/m --dataset_name org/d
--per_device_train_batch_size 4 --gradient_accumulation_steps=4 --steps_per_generation 8 --num_generations 4 --beta 0.04
--max_steps 50 --use_peft --lora_r 8 --lora_target_modules q_proj v_proj --loss_type dr_grpo --scale_rewards none
--logging_steps 1 --bf16 --warmup_steps 0.1 --report_to tensorboard"""


def translated(script, capsys):
    main(["translate", *script.split()])
    text = capsys.readouterr().out
    left_out = {line.split()[1] for line in text.splitlines() if line.startswith("#")}
    return load_config(yaml.safe_load(text)), left_out


def test_a_verl_script(capsys):
    config, left_out = translated(VERL, capsys)
    algo, train, rollout = config.algo, config.train, config.rollout
    assert (algo.name, algo.kl_coef, algo.kl_in, algo.kl_estimator) == ("grpo", 0.01, "loss", "k3")
    assert (rollout.prompts, rollout.samples, rollout.max_tokens, train.minibatches) == (512, 5, 1024, 4)
    assert (train.lr, train.weight_decay, config.data.epochs, config.eval.every) == (2e-6, 0.01, 15, 5)
    assert config.data.train == ("a.parquet", "b.parquet") and config.log.to == ("mlflow",)
    assert config.reward[0].fn == "r.py:compute_score"
    ours = {"trainer.unknown"}
    assert left_out == ours | {
        f"actor_rollout_ref.{key}" for key in ("rollout.name", "actor.ppo_micro_batch_size_per_gpu")
    }


def test_a_trl_script(capsys):
    config, left_out = translated(TRL, capsys)
    algo, train, lora = config.algo, config.train, config.model.lora
    assert (config.rollout.prompts, train.minibatches, train.steps, train.schedule) == (16, 2, 25, "linear")
    assert (algo.kl_coef, algo.advantage, algo.aggregation, algo.dual_clip) == (0.04, "centered", "constant", None)
    assert (lora.rank, lora.alpha, lora.targets, train.lr) == (8, 32, ("q_proj", "v_proj"), 1e-6)
    assert left_out == {"logging_steps", "warmup_steps"}
    config, left_out = translated("trl dpo --beta 0.3 --loss_type ipo --num_generations 2 --max_length 99", capsys)
    assert (config.algo.beta, config.algo.loss, config.data.max_tokens, config.data.epochs) == (0.3, "ipo", 99, 3)
    assert left_out == {"num_generations"}


def test_the_defaults_are_trls_own_and_every_key_is_ours():
    import trl

    classes = {"grpo": trl.GRPOConfig, "sft": trl.SFTConfig, "dpo": trl.DPOConfig, "reward": trl.RewardConfig}
    for method, of_method in translate.TRLS_DEFAULTS_BY_METHOD.items():
        theirs = {field.name: field.default for field in dataclasses.fields(classes[method])}
        assert (translate.TRLS_DEFAULTS | of_method).items() <= theirs.items(), method
    names = [*translate._SAME, *translate._RENAMED]  # noqa: SLF001
    ours = {key for name in names for key in translate._keys_for(name, 1)}  # noqa: SLF001
    assert {key for key in ours if not key.startswith("rollout.vllm.")} <= set(leaf_keys())


@pytest.mark.parametrize(
    ("script", "message"),
    [("", "needs a script's"), ("--beta 1", "Name TRL's method"), ("data.train_batch_size=$N", "shell variables")],
)
def test_a_mistake_is_named(script, message):
    with pytest.raises(UserError, match=message):
        translate.translate(script.split())


@pytest.mark.parametrize(("words", "expected"), [("--eval_strategy steps", ("org/d@test", 100)), ("", (None, None))])
def test_trls_evaluation_comes_with_its_held_out_split(words, expected):
    config = translate.translate(
        f"sft --model_name_or_path org/m --dataset_name org/d --eval_steps 100 {words}".split()
    ).config
    assert (config["data"].get("eval"), config.get("eval", {}).get("every")) == expected
