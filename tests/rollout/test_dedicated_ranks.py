"""Dedicated ranks, and asynchronous runs on several ranks, under torchrun."""

import json
import shutil
from contextlib import suppress

import families
import peft
import pictures
import psutil
import pytest
import tiny
import transformers
from comparing import assert_same_steps, outcome
from processes import finish, ranks, run, start, wait_for
from safetensors.torch import save_file
from shortcuts import wide
from uneven import UNEVEN, assert_each_prompt_once_within_the_bound, distinct_prompts

HELD_OUT = ("data.eval=builtin:reviews-eval", "eval.every=2", "eval.max_tokens=2")
EPISODES = ("env.path=tests/delays.py:Delayed", "env.turn_tokens=8", "data.max_prompt_tokens=40")
AGENT = ("env.agent=tests/forking.py:agent", "data.max_prompt_tokens=80", "rollout.max_tokens=30")


def often_flat(completion_ids):
    return [float(len(ids) > 8) for ids in completion_ids]


@pytest.fixture
def run_all(settings_for, tmp_path):
    """Runs each (name, settings) in one set of ranks. Returns what each rank saw, by the runs' names."""

    def ran(count, common, runs, model="llama-tied"):
        jobs = [settings_for(*common, *words, f"output={tmp_path / name}", model=model) for name, words in runs]
        (tmp_path / "jobs.json").write_text(json.dumps(jobs))
        run(*ranks(count), "tests/many_runs.py", tmp_path / "jobs.json")
        return {
            name: [json.loads((tmp_path / f"{name}.{rank}.json").read_text()) for rank in range(count)]
            for name, _ in runs
        }

    return ran


@pytest.mark.ranks(2)
@pytest.mark.wide
def test_one_rank_on_each_side(run_all, make_trainer, tmp_path):
    ppo = ("algo.kl_coef=0.1", "train.steps=4", "rollout.engine=vllm", *HELD_OUT)
    dapo = ("algo.name=dapo", "rollout.samples=2")
    stale = (*UNEVEN, distinct_prompts(tmp_path))
    lora = ("rollout.engine=vllm", "model.lora.rank=4", "train.lr=1e-2")
    seen = run_all(
        2,
        ["rollout.dedicated_ranks=1"],
        [
            ("ppo", ppo),
            ("ppo-resumed", (*ppo, "+signal")),
            ("ppo-resumed", ppo),
            ("dapo", (*dapo, "+flat")),
            ("stale", (*stale, *HELD_OUT, "rollout.engine=vllm", "+signal")),
            ("stale", (*stale, *HELD_OUT, "rollout.engine=vllm")),
            ("lora", (*stale, *lora)),
            ("merged", (*ppo, *lora, "train.zero_stage=3", "+dawdles")),
            ("bfloat16", (*stale, "rollout.engine=vllm", "model.dtype=bfloat16", "+float32-norms")),
            ("edited", (*stale, *lora, "+edit")),
            ("episodes", (*stale, *EPISODES)),
            ("agent", (*stale, *AGENT)),
            ("broken", (*stale, "data.shuffle=false", "data.max_prompt_tokens=40", "+breaks")),
            ("damaged", ("rollout.engine=vllm", "+damage")),
            ("no-data", ("data.train=missing.jsonl",)),
            ("no-engine", ("rollout.engine=vllm", "rollout.vllm.kv_cache_memory_bytes=1")),
        ],
    )

    # Without staleness, the steps are those of a colocated run, and a resume is exact.
    for name, trainer in [
        ("ppo", make_trainer(*ppo, model="llama-tied")),
        ("merged", make_trainer(*ppo, *lora, model="llama-tied")),
        ("dapo", make_trainer(*dapo, model="llama-tied", reward=often_flat)),
    ]:
        metrics = trainer.fit()
        assert_same_steps(tmp_path / name, trainer.output)
        for key in ("eval/reward", "rollout/refilled", "rollout/staleness_max"):
            assert seen[name][0]["metrics"].get(key) == pytest.approx(metrics.get(key))
    assert any(row["rollout/refilled"] for row in outcome(tmp_path / "dapo")[0])
    assert outcome(tmp_path / "ppo-resumed") == outcome(tmp_path / "ppo")
    _, second, third, _ = tiny.read_lines(tmp_path / "merged/metrics.jsonl")  # 3 s pass between these two
    assert 0 < third["time/engines_wait"] < second["time/step"] + third["time/step"] + 1
    training, generating = seen["ppo"]
    assert (training["trains"], generating["trains"]) == (True, False)
    assert (generating["metrics"], generating["step"]) == (training["metrics"], 4)

    for name in ("stale", "lora", "edited", "episodes", "agent"):
        assert_each_prompt_once_within_the_bound(tmp_path / name)
    assert seen["bfloat16"][0]["metrics"]["step"] == 6
    assert "The training ranks wait for" in (tmp_path / "stale/report.html").read_text()
    whole = sum(parameter.numel() for parameter in tiny.model("llama-tied").parameters())
    assert whole < seen["lora"][1]["elements broadcast"] < 2 * whole < seen["edited"][1]["elements broadcast"]
    assert seen["ppo"][1]["elements kept"] == seen["merged"][1]["elements kept"] == 0
    assert seen["lora"][1]["elements kept"] > seen["dapo"][1]["elements kept"] == whole

    errors = {
        "broken": "UserError: The environment, on ",
        "damaged": "SyncError: The checksum of ",
        "no-data": "missing.jsonl",
        "no-engine": "UserError: rollout.engine is vllm, but vLLM did not start",
    }
    for name, message in errors.items():
        assert all(message in of_rank["error"] for of_rank in seen[name]), seen[name]
    steps_done = len(tiny.read_lines(tmp_path / "broken/metrics.jsonl"))
    assert steps_done >= 2 and (tmp_path / f"broken/checkpoint-{steps_done}/resume/rollouts.0.safetensors").exists()


@pytest.mark.wide
@pytest.mark.ranks(4)
@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_two_ranks_on_each_side(run_all, make_trainer, tmp_path, tensor_parallel):
    ppo = ("algo.kl_coef=0.1", "rollout.engine=vllm", *HELD_OUT)
    stale = (*UNEVEN, distinct_prompts(tmp_path), "rollout.engine=vllm")
    layout = ["rollout.dedicated_ranks=2", f"rollout.tensor_parallel={tensor_parallel}", "train.zero_stage=3"]
    runs = [("ppo", ppo), ("stale", (*stale, "+signal")), ("stale", stale), ("episodes", (*stale, *EPISODES))]
    runs.append(("agent", (*stale, *AGENT)))
    seen = run_all(4, layout, [*runs, ("lora", (*stale, "model.lora.rank=4")), ("damaged", (*stale, "+damage"))])
    assert all("The checksum of" in of_rank["error"] for of_rank in seen["damaged"])
    assert_each_prompt_once_within_the_bound(tmp_path / "agent")

    colocated = make_trainer(*ppo, model="llama-tied")
    assert colocated.fit()["eval/reward"] == pytest.approx(seen["ppo"][1]["metrics"]["eval/reward"])
    assert_same_steps(tmp_path / "ppo", colocated.output)
    for name in ("stale", "episodes", "lora"):
        assert_each_prompt_once_within_the_bound(tmp_path / name)
    first, second = (of_rank["groups received"] for of_rank in seen["lora"][:2])
    assert first + second == 18 and min(first, second) >= 6


@pytest.mark.wide
@pytest.mark.ranks(2)
def test_a_generating_rank_needs_no_weights_for_any_family(run_all, tmp_path):
    runs = []
    for name, family in families.FAMILIES.items():
        words = [f"model.path={families.save(name, tmp_path / f'{name}-model')}", f"model.dtype={family.vllm_dtype}"]
        if name in ("idefics3", "qwen2_5_vl", "gemma3"):
            words.append(f"data.train={pictures.write_rows(tmp_path)}")
        has_experts = any("experts" in key for key in family.text)
        lora = ("model.lora.rank=4", f"model.lora.experts={has_experts}", "train.lr=1.5e-2", "train.zero_stage=3")
        runs += [(name, words), (f"{name}-lora", [*words, *lora])]
    seen = run_all(2, ["rollout.dedicated_ranks=1", "rollout.engine=auto", "algo.name=grpo", "train.lr=3e-3"], runs)
    for name, (training, generating) in seen.items():
        family = name.removesuffix("-lora")
        is_exact = families.FAMILIES[family].vllm_dtype == "float32"
        assert training["metrics"]["sync/logprob_gap"] < (1e-4 if is_exact else 0.03), name
        falls_back_to_hf = family == "gemma3" and not tiny.ON_GPU
        assert bool(generating["elements kept"]) == falls_back_to_hf, name


@pytest.mark.wide
@pytest.mark.ranks(2)
def test_a_generating_rank_without_weights_follows_an_adapters_shapes(run_all, model_folder, tmp_path):
    def saved_adapter(name, tokens, **options):
        model = transformers.AutoModelForCausalLM.from_pretrained(model_folder("llama-tied"))
        model.resize_token_embeddings(tokens)
        adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
        tiny.perturb(adapted)
        adapted.save_pretrained(tmp_path / f"{name}-adapter", save_embedding_layers=tokens != tiny.VOCABULARY)
        return name, [f"model.adapter={tmp_path}/{name}-adapter"]

    both = tiny.model("llama-tied")  # some checkpoints store a tied tensor under both of its names
    stored_twice = shutil.copytree(model_folder("llama-tied"), tmp_path / "twice-model")
    tensors = {name: tensor.cpu().clone() for name, tensor in both.state_dict().items()}
    save_file(tensors, stored_twice / "model.safetensors", {"format": "pt"})
    runs = [
        saved_adapter("resized", tiny.VOCABULARY + 16),
        saved_adapter("untied", tiny.VOCABULARY, modules_to_save=["lm_head"]),
        ("twice", [f"model.path={stored_twice}", "train.zero_stage=0"]),
        ("twice-sharded", [f"model.path={stored_twice}"]),
        ("float32-head", ["model.float32_head=true", "model.lora.rank=4"]),
    ]
    seen = run_all(2, ["rollout.dedicated_ranks=1", "rollout.engine=vllm", "train.zero_stage=3"], runs)
    for name in ("resized", "twice", "twice-sharded", "float32-head"):
        assert seen[name][0]["metrics"]["sync/logprob_gap"] < 1e-4 and seen[name][1]["elements kept"] == 0
    assert all("the shape or the tying of lm_head.weight" in of_rank["error"] for of_rank in seen["untied"])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", ["", wide("rollout.engine=vllm rollout.tensor_parallel=2 train.zero_stage=3")])
@pytest.mark.wide
def test_colocated_ranks_resume_to_the_bit_and_in_another_layout(run_all, make_trainer, tmp_path, layout):
    stale = (*UNEVEN, distinct_prompts(tmp_path))
    runs = [("unbroken", ()), ("resumed", ("+signal",)), ("resumed", ()), ("moved", ("+signal",))]
    run_all(2, [*stale, *layout.split()], [*runs, ("episodes", EPISODES)])
    make_trainer(*stale, f"output={tmp_path}/moved", model="llama-tied").fit()
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "unbroken")
    for name in ("unbroken", "moved", "episodes"):
        assert_each_prompt_once_within_the_bound(tmp_path / name)


@pytest.mark.wide
@pytest.mark.ranks(2)
@pytest.mark.parametrize("victim", [1, 0], ids=["generating", "training"])
def test_a_dead_rank_stops_both_sides_and_the_run_resumes_colocated(settings_for, make_trainer, tmp_path, victim):
    settings = (*UNEVEN, distinct_prompts(tmp_path, steps=20), "train.steps=20", *EPISODES, f"output={tmp_path}/run")
    words = settings_for(*settings, "checkpoint.every=2", "rollout.dedicated_ranks=1")
    job = start(*ranks(2), "launch/grpo.py", *words)
    wait_for((tmp_path / "run/checkpoint-2").exists, job)
    children = {child.environ().get("RANK"): child for child in psutil.Process(job.pid).children()}
    children[str(victim)].kill()
    printed = finish(job, status=None, timeout=60)
    assert printed.count("rlhf: error:") == 1 and f"rank {victim} ended without a word" in printed, printed
    assert "Engine: hf, as asked." in printed and not any(child.is_running() for child in children.values())
    make_trainer(*settings, reward=None).fit()
    assert_each_prompt_once_within_the_bound(tmp_path / "run")


@pytest.mark.wide
@pytest.mark.ranks(2)
def test_dedicated_ranks_on_ray_survive_a_dead_worker(settings_for, tmp_path):
    settings = (*UNEVEN, distinct_prompts(tmp_path, steps=20), "train.steps=20", *EPISODES, f"output={tmp_path}/run")
    words = settings_for(*settings, "checkpoint.every=2", "ray.workers=2", "rollout.dedicated_ranks=1")
    job = start("-m", "rlhf", "grpo", *words)
    wait_for((tmp_path / "run/checkpoint-2").exists, job)
    for child in psutil.Process(job.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if any(file.path.endswith("logs/rank-1.log") for file in child.open_files()):
                child.kill()
    printed = finish(job, status=1, timeout=90)
    assert printed.count("rlhf: error:") == 1 and "was lost" in printed and "Traceback" not in printed, printed
    assert "Resuming from" in run("-m", "rlhf", "grpo", *words)
    assert_each_prompt_once_within_the_bound(tmp_path / "run")


@pytest.mark.wide
@pytest.mark.ranks(2)
def test_an_agent_on_colocated_ranks(run_all, tmp_path):
    runs = [("split", ["rollout.tensor_parallel=2", "train.zero_stage=3"]), ("stale", ["rollout.max_staleness=1"])]
    seen = run_all(2, [*AGENT, "rollout.engine=vllm", "algo.kl_coef=0.1", "train.micro_batch_tokens=64"], runs)
    for of_ranks in seen.values():
        metrics = of_ranks[0]["metrics"]
        assert metrics["response/tokens_mean"] == pytest.approx(metrics["reward/agent/tokens"])
        assert metrics["response/turns_mean"] == 5 and metrics["sync/logprob_gap"] < 1e-4


@pytest.mark.ranks(2)
@pytest.mark.wide
def test_named_sets_and_a_self_judge_on_two_ranks(run_all, model_folder, tmp_path):
    rows = str(tiny.write_lines(tmp_path / "rows.jsonl", [{"prompt": text} for text in tiny.PROMPTS]))
    sets = {
        "plain": {"path": rows, "reward": {"fn": "tests/varied_reward.py"}},
        "judged": {"path": rows, "reward": {"judge": "self", "rubric": "Good?", "compare": True}},
        "played": {"path": rows, "env": {"path": "tests/delays.py:Delayed", "turn_tokens": 8}},
    }
    common = (f"data.train={json.dumps(sets)}", f"model.path={model_folder(max_position_embeddings=1024)}")
    runs = [
        ("sharded", ("train.zero_stage=3", "model.lora.rank=2")),
        ("split", ("rollout.engine=vllm", "rollout.tensor_parallel=2", "rollout.max_staleness=1")),
        ("dedicated", ("rollout.dedicated_ranks=1", "rollout.max_staleness=1")),
    ]
    for together in (runs[:2], runs[2:]):  # dedicated ranks need processes of their own
        run_all(2, (*common, "algo.name=grpo", "data.max_prompt_tokens=40", "train.steps=3"), together)
    # The top level has a reward of the same name as plain's own, and so is numbered.
    terms = {"plain": {"varied"}, "judged": {"judge"}, "played": {"varied_2", "environment"}}
    for name, _ in runs:
        records = [
            one for step in (1, 2, 3) for one in tiny.read_lines(tmp_path / name / f"rollouts/step-{step}.jsonl")
        ]
        assert sorted(record["source"] for record in records) == sorted([*terms] * 12)
        assert all(set(one["rewards"]) == terms[one["source"]] and one["reward"] is not None for one in records)
