"""Under sequence and expert parallelism, a pass gives the plain model's gradient, in a share of the memory."""

import json
import os

import families
import pytest
from hosts import can_make_hosts, two_hosts
from processes import finish, ranks, run

from rlhf import UserError, load_config
from rlhf.cli.plan import plan_for

UNEVEN, ONE_SAMPLE = [3, 1, 2], [1]  # the sizes of the groups


def case(name, sizes=None, stage=3, sequence=1, experts=1, **more):
    plan = {"stage": stage, "sequence_parallel": sequence, "expert_parallel": experts}
    return {"name": name, **({"sizes": sizes} if sizes else {}), **plan, **more}


@pytest.fixture
def results_of(tmp_path):
    def results(count, cases):
        run(*ranks(count), "tests/parallel_passes.py", json.dumps(cases), tmp_path / "results.json")
        return json.loads((tmp_path / "results.json").read_text())

    return results


def assert_exact(cases, results):
    print("The largest errors:", {key: max(errors[key] for errors in results) for key in results[0]})
    for own, errors in zip(cases, results, strict=True):
        assert all(error < 1e-4 for error in errors.values()), (own, errors)


def layouts(count):
    return [
        *(case("llama", sizes, stage, count) for sizes, stage in ((UNEVEN, 0), (ONE_SAMPLE, 2), (UNEVEN, 3))),
        *(case("qwen3_moe", sizes, experts=count) for sizes in (UNEVEN, ONE_SAMPLE)),
        case("qwen3_moe", UNEVEN, sequence=2, experts=2, gradient_checkpointing=True),
    ]


def assert_memory_falls(count, whole, sequences_split, experts_split):
    print(f"On {count} ranks: {whole} whole, {sequences_split} and {experts_split} split")
    assert 1 / count <= sequences_split["activations"] / whole["activations"] < 1.2 / count
    assert experts_split["experts"] == whole["experts"] / count > 0


def memory_cases(count):
    return [case("qwen3_moe"), case("qwen3_moe", sequence=count), case("qwen3_moe", experts=count)]


@pytest.mark.parametrize(
    "count",
    [pytest.param(2, marks=pytest.mark.ranks(2)), pytest.param(4, marks=[pytest.mark.ranks(4), pytest.mark.wide])],
)
def test_the_gradient_is_that_of_one_process_and_the_memory_is_shared(results_of, count):
    cases = layouts(count)
    if count == 4:  # two sets of ranks side by side, and sets of two sizes
        cases += [case("llama", UNEVEN, 1, 2), case("qwen3_moe", ONE_SAMPLE, sequence=2, experts=4)]
    results = results_of(count, cases + memory_cases(count))
    assert_exact(cases, results[:-3])
    assert_memory_falls(count, *results[-3:])


@pytest.mark.wide
@pytest.mark.cpu_only("both hosts would take the first GPU")
@pytest.mark.skipif(not can_make_hosts(), reason="network namespaces need root and iproute2")
def test_the_same_holds_across_two_hosts(tmp_path):
    cases, path = layouts(2), tmp_path / "results.json"
    with two_hosts() as hosts:
        for node in hosts.torchrun("tests/parallel_passes.py", json.dumps(cases + memory_cases(2)), path):
            finish(node)
    results = json.loads(path.read_text())
    assert_exact(cases, results[:-3])
    assert_memory_falls(2, *results[-3:])


@pytest.mark.wide
@pytest.mark.ranks(2)
def test_a_pass_that_is_compiled_or_offloaded_splits_too(results_of):
    cases = [
        case("llama", UNEVEN, 2, 2, gradient_checkpointing=True, offload_activations=True),
        case("qwen3_moe", UNEVEN, sequence=2, experts=2, gradient_checkpointing=True, offload_activations=True),
        case("qwen3_moe", UNEVEN, sequence=2, experts=2, compiles=True),
    ]
    assert_exact(cases, results_of(2, cases))


@pytest.mark.wide
@pytest.mark.ranks(2)
def test_every_family_that_the_planner_lets_split_gives_its_gradient(results_of, tmp_path):
    def can_split(name, key):
        families.config_of(name).save_pretrained(tmp_path / name)
        words = [f"model.path={tmp_path / name}", "algo.name=sft", "data.train=x", "data.max_tokens=64", f"{key}=2"]
        try:
            return plan_for(load_config(None, words), 2, 80, None)[1].fits
        except UserError as error:
            assert f"{key} is 2, but" in str(error)
            return False

    splits = {
        name: {
            "sequences": can_split(name, "train.sequence_parallel"),
            "experts": can_split(name, "train.expert_parallel"),
        }
        for name in families.FAMILIES
    }
    assert {name for name in splits if not splits[name]["sequences"]} == {
        *("qwen3_5", "qwen3_5_moe", "lfm2", "granitemoehybrid")
    }
    assert sum(own["experts"] for own in splits.values()) == 8
    cases = [
        case(name, UNEVEN, sequence=1 + own["sequences"], experts=1 + own["experts"])
        for name, own in splits.items()
        if any(own.values())
    ]
    assert_exact(cases, results_of(2, cases))
    if path := os.environ.get("FAMILY_RESULTS"):
        with open(path, "a") as file:
            file.writelines(json.dumps({"cell": [name, "split"], **own}) + "\n" for name, own in splits.items())
