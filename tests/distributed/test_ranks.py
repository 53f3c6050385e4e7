"""Any number of ranks, in any layout, takes the steps of one process."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import peft
import psutil
import pytest
import tiny
import torch
import transformers
from comparing import COMMON, assert_same_steps
from hypothesis import given
from hypothesis import strategies as st
from processes import ROOT, finish, ranks, run, start, two_nodes, wait_for
from shortcuts import wide
from torch.distributed import HashStore, ProcessGroup, ProcessGroupGloo

from rlhf.distributed.balance import balanced_ranks
from rlhf.distributed.ranks import Ranks

ALONE = ("rollout.tensor_parallel=1", "train.zero_stage=0", "train.micro_batch_tokens=2048", "rollout.offload=false")
ALONE += ("train.gradient_checkpointing=false", "train.offload_optimizer=false")
CLASSIFIER = {"auto_class": transformers.AutoModelForSequenceClassification, "num_labels": 1}


def run_layouts(count, layouts, tmp_path):
    (tmp_path / "layouts.json").write_text(json.dumps(layouts))
    run(*ranks(count), "tests/layouts.py", tmp_path / "layouts.json")


def save_adapter(base, task, folder):
    """It also replaces weights of its base, which ZeRO-3 has sharded by then."""
    auto_class = CLASSIFIER["auto_class"] if task == "SEQ_CLS" else transformers.AutoModelForCausalLM
    lora = peft.LoraConfig(task_type=task, target_modules=["q_proj", "embed_tokens"], bias="all")
    model = peft.get_peft_model(auto_class.from_pretrained(base), lora)
    tiny.perturb(model, 0.1)
    model.get_input_embeddings().weight.data.mul_(2)
    model.save_pretrained(folder)


def seen_in(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("seen-*.json"))]


# The algorithm, the ZeRO stage and the ranks in a replica. Together, each stage has each algorithm and each size.
FIRST_HALF = [("ppo", 0, 1), ("grpo", 1, 1), ("grpo", 2, 2), ("ppo", 3, 2)]
SECOND_HALF = [("grpo", 0, 2), ("ppo", 1, 2), ("ppo", 2, 1), ("grpo", 3, 1)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("cells", [FIRST_HALF, wide(SECOND_HALF)], ids=["first half", "second half"])
def test_two_ranks_in_every_layout(settings_for, make_trainer, model_folder, tmp_path, cells):
    scorer = model_folder(seed=2, **CLASSIFIER)
    save_adapter(scorer, "SEQ_CLS", tmp_path / "scorer-adapter")
    save_adapter(model_folder(), "CAUSAL_LM", tmp_path / "policy-adapter")
    kinds = {
        "ppo": ("rollout.engine=vllm", f"critic.path={model_folder()}"),
        "grpo": ("rollout.engine=vllm", "algo.name=grpo"),
        "lora": ("rollout.engine=vllm", "algo.name=grpo", "model.lora.rank=4"),
        "qlora": ("rollout.engine=vllm", "algo.name=grpo", "model.lora.rank=4", "model.quantize=nf4"),
        "hf-ppo": ("train.minibatches=2", f"model.path={model_folder('llama-tied')}"),
        "episodes": (
            "rollout.engine=vllm",
            "env.path=delays:Delayed",
            "env.turn_tokens=3",
            "data.max_prompt_tokens=64",
        ),
        "hf-grpo": ("algo.name=grpo", "rollout.prompts=1"),
        "scorer": (f"reward.model={scorer}", "algo.name=grpo", "algo.refills=1"),
        "adapted-scorer": (
            f"reward.model={tmp_path}/scorer-adapter",
            f"model.adapter={tmp_path}/policy-adapter",
            "rollout.prompts=1",
        ),
    }
    layouts = [
        (kind, f"train.zero_stage={stage}", f"rollout.tensor_parallel={size}", f"rollout.offload={stage > 1}")
        for kind, stage, size in cells
    ]
    more_layouts = [
        ("hf-ppo", "train.zero_stage=2", "train.offload_optimizer=true", "train.micro_batch_tokens=1"),
        ("lora", "train.zero_stage=2", "rollout.offload=true"),
        ("grpo", "train.zero_stage=2", "rollout.offload=true", "rollout.share_weights=true"),
        ("qlora", "train.zero_stage=2", "rollout.share_weights=true"),
        (
            "lora",
            "train.zero_stage=3",
            "rollout.tensor_parallel=2",
            "rollout.offload=true",
            "train.gradient_checkpointing=true",
        ),
        ("hf-ppo", "train.zero_stage=3", "train.gradient_checkpointing=true", "train.offload_optimizer=true"),
        ("hf-grpo", "train.zero_stage=3"),
        ("episodes", "rollout.tensor_parallel=2"),
        ("scorer", "train.zero_stage=3", "rollout.offload=true"),
        ("adapted-scorer", "train.zero_stage=3"),  # one of the ranks has nothing to score
    ]
    layouts += more_layouts[:2] if cells == FIRST_HALF else more_layouts[2:]
    words = [
        settings_for(*COMMON, *kinds[kind], *rest, f"output={tmp_path}/{n}") for n, (kind, *rest) in enumerate(layouts)
    ]
    alone = {
        kind: make_trainer(*COMMON, *settings, *ALONE, reward=None if "scorer" in kind else tiny.varied)
        for kind, settings in kinds.items()
        if any(kind == layout[0] for layout in layouts)
    }
    for trainer in alone.values():
        trainer.fit()
    # One process hands over to two ranks, and two ranks to one process.
    make_trainer(*COMMON, *kinds["hf-ppo"], "train.steps=2", f"output={tmp_path}/from-one").fit()
    words += [
        settings_for(*COMMON, *kinds["hf-ppo"], "train.steps=4", "train.zero_stage=3", f"output={tmp_path}/from-one")
    ]
    tail = ("rollout.tensor_parallel=2", "rollout.extra_prompts=3", "algo.refills=1", f"output={tmp_path}/tail")
    run_layouts(2, [*words, settings_for(*kinds["grpo"], *tail)], tmp_path)
    assert len(tiny.read_lines(tmp_path / "tail/rollouts/step-2.jsonl")) == 12

    for number, (kind, *rest) in enumerate(layouts):
        folder = tmp_path / str(number)
        assert_same_steps(folder, alone[kind].output)
        seen, rollout = seen_in(folder), alone[kind].config.rollout
        assert sum(rank["rewarded"] for rank in seen) == 2 * rollout.prompts * rollout.samples
        assert all(
            share == pytest.approx(0.5 if "train.zero_stage=3" in rest else 1) for share in seen[1]["loaded shares"]
        )
        assert seen[0]["listening"] == seen[1]["listening"] == ["127.0.0.1"]
        assert seen[1]["reached"] == [2 if "rollout.tensor_parallel=2" in rest else 1, 2, 2]
        for first, second in zip(*(rank["trained tokens"] for rank in seen), strict=True) if kind == "grpo" else ():
            assert [max(first + second)] in (first, second)  # the best split of three groups
    unbroken = make_trainer(*COMMON, *kinds["hf-ppo"], "train.steps=4")
    unbroken.fit()
    from_two = [str(number) for number, (kind, *_) in enumerate(layouts) if kind == "hf-ppo"]
    for name in from_two:
        make_trainer(*COMMON, *kinds["hf-ppo"], "train.steps=4", f"output={tmp_path}/{name}").fit()
    for name in ("from-one", *from_two):
        assert_same_steps(tmp_path / name, unbroken.output)


@pytest.mark.ranks(4)
@pytest.mark.wide
def test_four_ranks_as_two_replicas(settings_for, make_trainer, tmp_path):
    settings = (*COMMON, "rollout.engine=vllm", "algo.name=grpo")
    layout = ("train.zero_stage=3", "rollout.tensor_parallel=2", "rollout.offload=true", f"output={tmp_path}/four")
    loads = [settings_for(*COMMON, f"rollout.samples={n}", f"output={tmp_path}/{n}-samples") for n in (4, 32)]
    run_layouts(4, [settings_for(*settings, *layout), *loads], tmp_path)
    # No rank hears of all the samples.
    few, many = ([rank["bytes in fit"] for rank in seen_in(tmp_path / f"{n}-samples")] for n in (4, 32))
    growth = [more - fewer for more, fewer in zip(many, few, strict=True)]
    logged = sum(path.stat().st_size for path in tmp_path.glob("32-samples/rollouts/*.jsonl"))
    assert max(growth) < 0.02 * logged
    alone = make_trainer(*settings, *ALONE)
    alone.fit()
    assert_same_steps(tmp_path / "four", alone.output)
    assert not list(Path("/dev/shm").glob("*tp:0-2_*"))  # which a kill would leave behind
    assert [(rank["reached"], rank["source"]) for rank in seen_in(tmp_path / "four")] == [
        ([2, 4, 4], r) for r in (0, 0, 2, 2)
    ]


@pytest.mark.parametrize("size", [2, 3, 5, 8, 13])
def test_every_rank_learns_of_any_one_ranks_flag(monkeypatch, size):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = HashStore()

    def answers(rank):
        group, gloo = ProcessGroup(store, rank, size), ProcessGroupGloo(store, rank, size, timedelta(seconds=30))
        group._register_backend(torch.device("cpu"), ProcessGroup.BackendType.GLOO, gloo)  # noqa: SLF001
        own = Ranks(rank, size, message_group=group)
        return own, [own.all_reduce_any(rank == flagged) for turn in range(size) for flagged in (turn, None)]

    with ThreadPoolExecutor(size) as threads:
        by_rank = list(threads.map(answers, range(size)))  # with the groups, so that none closes before the rest end
    assert [told for _, told in by_rank] == [[True, False] * size] * size


@given(st.lists(st.integers(0, 100)), st.integers(1, 8))
def test_loads_differ_by_at_most_one_item(costs, count):
    homes = balanced_ranks(costs, count)
    loads = [sum(cost for cost, home in zip(costs, homes, strict=True) if home == rank) for rank in range(count)]
    assert sum(loads) == sum(costs) and max(loads) - min(loads) <= max(costs, default=0)


FAULTY = """
import os, signal, time

def reward(completion_ids, trainer_state):
    if trainer_state.global_step == 2:
        if os.environ["RANK"] == "0":
            time.sleep(600)  # so it cannot learn of the fault from a collective
        {fault}
    return [sum(ids) % 17 / 17 for ids in completion_ids]
"""


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("os.kill(os.getppid(), signal.SIGKILL)", "rank 1 ended without a word"),
        pytest.param("1 / 0", "ZeroDivisionError", marks=pytest.mark.wide),
    ],
    ids=["killed", "raises"],
)
@pytest.mark.cpu_only("both nodes would take the first GPU")
@pytest.mark.wide
def test_two_nodes_train_together_and_end_together(settings_for, make_trainer, tmp_path, fault, cause):
    (tmp_path / "faulty.py").write_text(FAULTY.format(fault=fault))
    settings = settings_for(
        *COMMON, f"reward.fn={tmp_path}/faulty.py:reward", "train.steps=5", f"output={tmp_path}/nodes"
    )
    nodes = two_nodes("launch/ppo.py", *settings)
    try:
        wait_for((tmp_path / "nodes/rollouts/step-2.jsonl").exists, nodes[0])
        deadline = time.monotonic() + 60
        printed = [finish(node, status=None, timeout=deadline - time.monotonic()) for node in nodes]
    finally:
        for node in nodes:
            node.kill()
    assert printed[0].count(cause) == 1 and "Connection closed" not in "".join(printed)
    alone = make_trainer(*COMMON)
    alone.fit()
    assert_same_steps(tmp_path / "nodes", alone.output)


@pytest.mark.ranks(2)
@pytest.mark.wide
def test_sigterm_to_torchrun_saves_and_no_rank_outlives_a_kill(settings_for, tmp_path):
    output = tmp_path / "run"
    command = (
        *ranks(2),
        "launch/grpo.py",
        *settings_for("reward.fn=varied_reward:varied", "train.steps=9999", "checkpoint.every=0", f"output={output}"),
    )
    launcher = start(*command)
    wait_for((output / "rollouts/step-3.jsonl").exists, launcher)
    assert "another run is live" in run("-m", "rlhf", "grpo", *command[6:], status=2)
    launcher.send_signal(signal.SIGTERM)
    printed = finish(launcher, status=None, timeout=25)
    step = tiny.read_lines(output / "metrics.jsonl")[-1]["step"]
    assert f"Stopped after step {step}" in printed and (output / f"checkpoint-{step}/resume").is_dir()

    launcher = start(*command)
    wait_for((output / f"rollouts/step-{step + 2}.jsonl").exists, launcher)
    children = psutil.Process(launcher.pid).children()
    launcher.kill()
    assert (
        f"Resuming from {output}/checkpoint-{step}" in launcher.communicate(timeout=10)[0]
    )  # the pipe closes with them
    assert len(children) == 2


@pytest.mark.ranks(2)
@pytest.mark.wide
def test_two_ray_workers_train_together_and_stop_on_a_signal(settings_for, make_trainer, tmp_path):
    settings = settings_for(
        *COMMON, "reward.fn=varied_reward:varied", "ray.workers=2", "train.steps=9999", "output=on-ray"
    )
    driver = start(ROOT / "launch/grpo.py", *settings, cwd=tmp_path)
    wait_for((tmp_path / "on-ray/rollouts/step-2.jsonl").exists, driver)
    family = psutil.Process(driver.pid).children(recursive=True)
    ids = {driver.pid, *(process.pid for process in family)}
    listening = [each for each in psutil.net_connections() if each.pid in ids and each.status == psutil.CONN_LISTEN]
    exposed = [each for each in listening if not each.laddr.ip.endswith("127.0.0.1")]
    driver.send_signal(signal.SIGTERM)
    assert "Stopped after step" in finish(driver, status=128 + signal.SIGTERM, timeout=60)
    assert len(listening) > 4 and len(exposed) <= 1, exposed  # Ray Train's own store
    step = tiny.read_lines(tmp_path / "on-ray/metrics.jsonl")[-1]["step"]
    assert len(list(tmp_path.glob(f"on-ray/checkpoint-{step}/resume/policy.weights.*"))) == 2
    (tmp_path / "on-ray/metrics.jsonl").write_text(
        "".join((tmp_path / "on-ray/metrics.jsonl").read_text().splitlines(True)[:2])
    )
    alone = make_trainer(*COMMON, "algo.name=grpo")
    alone.fit()
    assert_same_steps(tmp_path / "on-ray", alone.output)
