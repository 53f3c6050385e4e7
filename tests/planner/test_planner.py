"""The memory planner, and its choice of what to compile."""

import families
import pytest
import torch
import transformers

from rlhf import UserError, load_config
from rlhf.cli.main import main
from rlhf.cli.plan import plan_for
from rlhf.planner.compiling import should_compile_cpu_engine, should_compile_pass
from rlhf.planner.estimate import Machine
from rlhf.planner.shapes import workload_of
from rlhf.train import build as parts
from rlhf.types import OFFLOADABLE

QLORA = ("model.lora.rank=16", "model.quantize=nf4")


@pytest.fixture(scope="module")
def seven_billion(tmp_path_factory):
    folder = tmp_path_factory.mktemp("7b")
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
    transformers.Qwen2Config(**sizes, num_attention_heads=28, num_key_value_heads=4).save_pretrained(folder)
    return [f"model.path={folder}", "algo.name=grpo", "rollout.max_tokens=1024", "rollout.prompts=128"]


def planned(words, gpus, memory, *more):
    return plan_for(load_config(None, [*words, "data.train=x", *more]), gpus, memory, None)[1]


def test_the_plan_follows_the_hardware(seven_billion):
    roomy, usual, tight = (planned(seven_billion, 8, memory) for memory in (400, 80, 32))
    assert roomy.fits and usual.fits and tight.fits
    assert (roomy.memory.zero_stage, roomy.memory.gradient_checkpointing, roomy.memory.offloaded) == (2, False, ())
    assert usual.phases["train"].device["optimizer"] == pytest.approx(7.616e9 * 12 / 8, rel=1e-3)
    assert (
        tight.memory.gradient_checkpointing
        and tight.memory.offloaded == OFFLOADABLE[: len(tight.memory.offloaded)] != ()
    )
    assert planned(seven_billion, 1, 80).memory.offload_optimizer
    assert not planned(seven_billion, 1, 24).fits and planned(seven_billion, 1, 40, "model.lora.rank=16").fits


def test_sequences_are_split_only_if_one_would_not_fit_otherwise(seven_billion, tmp_path):
    long = (*seven_billion, "rollout.max_tokens=127000", "rollout.prompts=8")
    folder = seven_billion[0].partition("=")[2]
    transformers.AutoConfig.from_pretrained(folder, max_position_embeddings=131072).save_pretrained(tmp_path)
    long += (f"model.path={tmp_path}",)
    assert planned(long, 8, 80).fits and planned(long, 8, 80).memory.sequence_parallel == 1
    assert not planned(long, 8, 80, "train.offload_activations=false", "train.sequence_parallel=1").fits
    auto, four = (
        planned(long, 8, 80, "train.offload_activations=false", f"train.sequence_parallel={n}") for n in ("auto", 4)
    )
    assert auto.fits and auto.memory.sequence_parallel == 2
    assert auto.phases["train"].device["activations"] == pytest.approx(
        2 * four.phases["train"].device["activations"], rel=0.05
    )


@pytest.mark.parametrize(
    ("family", "gpus", "settings", "reason"),
    [
        ("llama", 1, "train.sequence_parallel=2", "does not divide the run's 1 training rank"),
        ("llama", 4, "train.sequence_parallel=4", "the policy's 2 attention heads.* it can be 1 or 2"),
        ("lfm2", 2, "train.sequence_parallel=2", "the policy's recurrent layers need the whole sequence"),
        ("llama", 2, "train.expert_parallel=2", "the model has no experts"),
        ("mixtral", 3, "train.expert_parallel=2", "does not divide the run's 3 training ranks"),
        ("mixtral", 8, "train.expert_parallel=8", "does not divide the 4 experts"),
        ("mixtral", 2, "train.expert_parallel=2 train.zero_stage=2", "ZeRO-3, which train.zero_stage=2 rules out"),
        ("mixtral", 2, "train.expert_parallel=2 train.optimizer=muon", "which train.optimizer=muon rules out"),
        ("mixtral", 2, "train.expert_parallel=2 train.deepspeed.zero_optimization.stage=1", r"n\.stage=1 rules out"),
        ("mixtral", 2, "train.expert_parallel=2 model.lora.rank=2 model.lora.experts=true", "model.lora.experts"),
    ],
)
def test_a_split_that_cannot_work_is_refused_and_auto_leaves_it_out(tmp_path, family, gpus, settings, reason):
    families.config_of(family).save_pretrained(tmp_path)
    words = [f"model.path={tmp_path}", "algo.name=grpo", "data.max_prompt_tokens=64", *settings.split()]
    with pytest.raises(UserError, match=reason):
        planned(words, gpus, 80)
    memory = planned(words, gpus, 80, "train.sequence_parallel=auto", "train.expert_parallel=auto").memory
    assert (memory.sequence_parallel, memory.expert_parallel) == (1, 4 if gpus == 8 else 1)


def test_the_refusal_of_split_experts_names_shared_weights_when_they_are_the_cause(tmp_path):
    families.config_of("mixtral").save_pretrained(tmp_path)
    words = [f"model.path={tmp_path}", "algo.name=grpo", "data.max_prompt_tokens=64", "train.expert_parallel=2"]
    with pytest.raises(UserError, match=r"which rollout\.share_weights=true rules out"):
        planned(words, 2, 80, "rollout.share_weights=true")


def test_each_side_of_a_split_is_planned_by_itself(seven_billion, capsys):
    plan = planned(seven_billion, 8, 80, "rollout.dedicated_ranks=2", "rollout.tensor_parallel=2")
    training, generating = plan.phases["train"].device, plan.phases["generate"].device
    assert plan.fits and plan.memory.offloaded == ()
    assert training["optimizer"] == pytest.approx(7.616e9 * 12 / 6, rel=1e-3) and "engine" not in training
    assert generating["engine"] == pytest.approx(7.616e9, rel=1e-3) and "optimizer" not in generating

    caches = [planned(seven_billion, 8, 400, f"rollout.max_staleness={bound}").memory.cache_bytes for bound in (0, 2)]
    assert caches[1] == 3 * caches[0]
    main(["plan", *seven_billion, "rollout.dedicated_ranks=2", "--gpus", "8", "--gpu-memory", "80"])
    assert "6 to train, and 2 to generate" in capsys.readouterr().out
    with pytest.raises(UserError, match="leaves none of --gpus 2 to train"):
        planned(seven_billion, 2, 80, "rollout.dedicated_ranks=2")


def test_under_zero_3_no_host_holds_a_whole_model(seven_billion):
    scorer = seven_billion[0].replace("model.path", "reward.model")
    split = (scorer, "rollout.dedicated_ranks=4", "model.lora.rank=16")
    whole, sharded = (planned(seven_billion, 8, 80, *split, f"train.zero_stage={stage}").phases for stage in (2, 3))
    assert whole["generate"].host["policy"] > 15e9 and "policy" not in sharded["generate"].host
    assert whole["train"].device["other models"] == 4 * sharded["train"].device["other models"] > 14e9
    assert all(phase.host_bytes < 5e9 for phase in sharded.values())


def test_vllm_stays_awake_only_where_it_fits_beside_the_pass(seven_billion):
    lora = ("model.lora.rank=16", "rollout.prompts=32", "rollout.max_tokens=512", "data.max_prompt_tokens=200")
    assert planned(seven_billion, 1, 64, *lora).engine_stays_awake  # since it holds no weights of its own
    lora += ("rollout.share_weights=false",)
    roomy, tight = (planned(seven_billion, 1, memory, *lora) for memory in (85, 48))
    assert roomy.fits and roomy.engine_stays_awake and not roomy.memory.gradient_checkpointing
    assert roomy.phases["train"].device["engine"] == pytest.approx(2 * 7.66e9, rel=0.01)
    assert tight.fits and not tight.engine_stays_awake and "engine" not in tight.phases["train"].device
    assert not planned(seven_billion, 1, 85, *lora, "rollout.offload=true").engine_stays_awake


def test_one_card_holds_what_it_should(seven_billion, tmp_path):
    sizes = {"hidden_size": 5120, "intermediate_size": 27648, "num_hidden_layers": 64, "vocab_size": 152064}
    transformers.Qwen2Config(**sizes, num_attention_heads=40, num_key_value_heads=8).save_pretrained(tmp_path)
    lora = ("model.lora.rank=16", "data.max_prompt_tokens=512")  # with the response, 1,536 tokens
    for memory, more in [(24, "seed=0"), (12, "model.quantize=nf4"), (80, f"model.path={tmp_path}")]:
        plan = planned(seven_billion, 1, memory, *lora, more)
        assert plan.fits and plan.memory.shares_weights and "policy" not in plan.memory.offloaded
        assert not planned(seven_billion, 1, memory, *lora, more, "rollout.share_weights=false").fits
    roomy = planned(seven_billion, 1, 80, *lora, "model.quantize=nf4", "rollout.prompts=8")
    assert not roomy.memory.shares_weights  # a copy is faster


def test_activations_are_offloaded_only_when_they_must_be(seven_billion):
    long = ("model.lora.rank=16", "rollout.max_tokens=30000")
    roomy, tight = (planned(seven_billion, 1, memory, *long) for memory in (80, 32))
    assert roomy.fits and not roomy.memory.offload_activations and tight.fits and tight.memory.offload_activations
    assert tight.phases["train"].host["layers' inputs"] == pytest.approx(32768 * 28 * 3584 * 2)


def test_every_piece_of_advice_is_enough(seven_billion, capsys):
    for memory, more in [
        (16, ()),
        (12, (*QLORA, "rollout.max_tokens=16000")),
        (24, ("algo.kl_coef=0.1",)),
        (12, ("model.lora.rank=16",)),
    ]:
        main(["plan", *seven_billion, *more, "--gpu-memory", str(memory)])
        changes = capsys.readouterr().out.partition("It would fit with ")[2].strip(".\n").split(", or with ")
        for change in changes:
            gpus, words = (2, []) if change == "2 GPUs to train on" else (1, change.partition(",")[0].split())
            assert change and planned(seven_billion, gpus, memory, *more, *words).fits, change
    main(["plan", *seven_billion, "model.lora.rank=16", "--gpu-memory", "4"])
    shown = capsys.readouterr().out
    assert "falls with" in shown and "model.quantize=nf4 (to" in shown and "max_tokens" not in shown


def test_the_plan_command_says_what_to_change(seven_billion, capsys):
    main(["plan", *seven_billion, "--gpus", "8", "--gpu-memory=80"])
    shown = capsys.readouterr().out
    assert all(word in shown for word in ("7,616M", "train ", "sync ", "generate ", "It fits with: train.zero_stage="))
    main(["plan", *seven_billion, "train.zero_stage=0", "--gpus", "8", "--gpu-memory", "80"])
    assert "This would fit: train.zero_stage=2" in capsys.readouterr().out
    main(["plan", *seven_billion, "--gpu-memory", "16"])
    assert "model.lora.rank=16" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["plan", *seven_billion, "--gpus", "0"])
    assert "--gpus" in capsys.readouterr().err


@pytest.mark.parametrize("lora", ["model.lora.rank=0", "model.lora.rank=4", "model.lora={rank: 2, targets: [q_proj]}"])
@pytest.mark.parametrize("model", ["llama-tied", "qwen3"])
def test_the_planner_counts_the_parameters_that_a_run_has(make_trainer, model, lora):
    trainer = make_trainer(lora, model=model)
    shape = workload_of(trainer.config, torch.float32, 8).policy
    assert shape.parameters == sum(p.numel() for p in trainer.model.parameters())
    assert shape.trained == sum(p.numel() for p in trainer.model.parameters() if p.requires_grad)


def test_a_run_that_will_not_fit_is_warned_and_takes_the_smallest_layout(
    make_trainer, model_folder, monkeypatch, capsys
):
    monkeypatch.setattr(parts, "machine_across_ranks", lambda ranks: Machine("cpu", 1, 1e8, 1e8))
    trainer = make_trainer(
        "train.micro_batch_tokens=500", f"model.path={model_folder(num_hidden_layers=8)}", "rollout.samples=32"
    )
    assert (
        "not expected to fit" in capsys.readouterr().out
        and trainer.run.models.policy.settings.memory.gradient_checkpointing
    )


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_auto_compiles_only_a_run_that_is_long_enough(tmp_path, kind):
    sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "num_attention_heads": 14}
    transformers.Qwen2Config(**sizes, num_key_value_heads=2).save_pretrained(tmp_path)

    def compiles(*words):
        config = load_config(None, [f"model.path={tmp_path}", "algo.name=grpo", *words])
        work, machine = workload_of(config, torch.bfloat16, 100), Machine(kind, 1, 80e9, 80e9)
        return should_compile_pass(work, machine), should_compile_cpu_engine(work, machine)

    short = ("train.steps=2", "rollout.prompts=2")
    assert compiles("train.steps=1000") == (True, kind == "cpu")
    assert compiles("train.steps=1000", "train.compile=false", "model.lora.rank=4") == (False, False)
    assert compiles(*short) == (False, False) and compiles(*short, "train.compile=true") == (True, False)
