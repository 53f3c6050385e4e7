"""generate, score and evaluate, against plain transformers taking one row at a time."""

import contextlib
import json
import math
import os
import shutil
from types import SimpleNamespace

import peft
import psutil
import pytest
import tiny
import torch
import transformers
from job_rows import ANSWERED, ROWS
from processes import ranks, run, start, wait_for
from tiny import greedy

from rlhf import UserError, load_config
from rlhf.cli.main import main
from rlhf.jobs.evals.likelihood import continuation
from rlhf.jobs.evals.summary import summarize
from rlhf.jobs.evaluate import evaluate
from rlhf.jobs.generate import generate, parsed
from rlhf.jobs.score import score

ENGINES = ["vllm", "hf", "deepspeed"]
CLASSIFIER = {"auto_class": transformers.AutoModelForSequenceClassification, "num_labels": 1}


def plain_logprob(model, context, text):
    tokenizer = tiny.tokenizer()
    trajectory = tiny.Trajectory(
        tokenizer.encode(context), ids := tokenizer.encode(text, add_special_tokens=False), [True] * len(ids), [], "eos"
    )
    return tiny.plain_logprobs(model, trajectory).sum().item()


def assert_generated(rows, model=None):
    expected = greedy(model or tiny.model(), tiny.tokenizer(), [row["prompt"] for row in ROWS])
    assert all(row.pop("finish") in (["eos"], ["length"]) for row in rows)
    assert rows == [row | {"responses": [text]} for row, text in zip(ROWS, expected, strict=True)]


def assert_scored(rows):
    model, tokenizer = tiny.model(**CLASSIFIER), tiny.tokenizer()
    for row, given in zip(rows, ANSWERED, strict=True):
        expected = [
            model(tiny.ids([tokenizer.encode(row["prompt"] + text)])).logits.item() for text in row["responses"]
        ]
        assert row == given | {"scores": pytest.approx(expected, abs=1e-4)}


def assert_choices(details, model=None):
    for row, detail in zip(ROWS, tiny.read_lines(details), strict=True):
        expected = [plain_logprob(model or tiny.model(), row["prompt"], f" {choice}") for choice in row["choices"]]
        assert detail["logprobs"] == pytest.approx(expected, abs=1e-4)
        assert detail["loss_over_choices"] == pytest.approx(
            -torch.tensor(expected).log_softmax(0)[row["answer"]].item(), abs=1e-4
        )
        assert detail["correct_normalized"] == (
            max(range(3), key=lambda i: expected[i] / len(row["choices"][i])) == row["answer"]
        )


def details_in(folder):
    return next(path for path in folder.glob("*.jsonl") if path.name != "results.jsonl")


@pytest.mark.parametrize("engine", ENGINES)
def test_every_engine_gives_what_plain_transformers_gives(run_job, tmp_path, engine, capfd):
    assert_generated(run_job(generate, "out.jsonl", f"rollout.engine={engine}"))
    (result,) = run_job(evaluate, "choice", f"rollout.engine={engine}", "task.kind=choice")
    assert_choices(details_in(tmp_path / "choice"))
    assert {name: part["rows"] for name, part in result["categories"].items()} == {"a": 3, "b": 2}
    assert capfd.readouterr().out.count(f"Engine: {engine}") == 2


@pytest.mark.parametrize("engine", ["vllm", "hf"])
def test_a_reward_model_scores_any_number_of_responses(run_job, model_folder, engine, capfd):
    assert_scored(
        run_job(
            score,
            "out.jsonl",
            f"rollout.engine={engine}",
            f"reward.model={model_folder(**CLASSIFIER)}",
            "reward.input=text",
            rows=ANSWERED,
        )
    )
    assert ("Engine: vllm" in capfd.readouterr().out) == (engine == "vllm")


@pytest.mark.ranks(2)
@pytest.mark.wide
def test_under_torchrun_with_replicas_and_with_tensor_parallelism(job_settings, model_folder, tmp_path):
    scoring = (f"reward.model={model_folder(**CLASSIFIER)}", "reward.input=text")
    layouts = {"hf": 1, "vllm": 2, "deepspeed": 2}
    jobs = [
        ["generate", *job_settings(f"{e}.jsonl", f"rollout.engine={e}", f"rollout.tensor_parallel={n}")]
        for e, n in layouts.items()
    ]
    jobs += [
        ["evaluate", *job_settings(e, f"rollout.engine={e}", f"rollout.tensor_parallel={n}", "task.kind=choice")]
        for e, n in layouts.items()
    ]
    jobs += [
        [
            "score",
            *job_settings(
                f"scored-{e}.jsonl",
                f"rollout.engine={e}",
                f"rollout.tensor_parallel={layouts[e]}",
                *scoring,
                rows=ANSWERED,
            ),
        ]
        for e in ("hf", "vllm")
    ]
    (tmp_path / "jobs.py").write_text(
        "import importlib, rlhf, torch\n"
        f"for name, *words in {jobs!r}:\n"
        "    getattr(importlib.import_module(f'rlhf.jobs.{name}'), name)(rlhf.load_config(None, words))\n"
        "torch.distributed.destroy_process_group()\n"
    )
    run(*ranks(2), tmp_path / "jobs.py")
    for engine in layouts:
        assert_generated(tiny.read_lines(tmp_path / f"{engine}.jsonl"))
        assert_choices(details_in(tmp_path / engine))
    for engine in ("hf", "vllm"):
        assert_scored(tiny.read_lines(tmp_path / f"scored-{engine}.jsonl"))


@pytest.mark.ranks(2)
@pytest.mark.wide
def test_on_ray_a_killed_worker_and_a_killed_job_lose_and_repeat_no_row(job_settings, run_job, tmp_path):
    rows, output = [{"prompt": f"Row {number}"} for number in range(400)], tmp_path / "ray.jsonl"
    settings = ("rollout.temperature=1", "rollout.samples=2", "rollout.max_tokens=20")

    def written():
        return output.read_bytes().count(b"\n") if output.exists() else 0

    driver = start("launch/generate.py", *job_settings("ray.jsonl", *settings, "ray.workers=2", rows=rows))
    wait_for(written, driver)
    family = psutil.Process(driver.pid).children(recursive=True)
    next(process for process in family if "MapWorker" in " ".join(process.cmdline())).kill()
    wait_for(lambda before=written(): written() > before + 40, driver)
    for process in (psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    driver.communicate()
    assert written() < 400
    with output.open("a") as file:
        file.write('{"prompt": "cut sho')
    assert run_job(generate, "ray.jsonl", *settings, rows=rows) == run_job(
        generate, "whole.jsonl", *settings, "task.chunk=100", rows=rows
    )


@pytest.mark.wide
@pytest.mark.ranks(2)
def test_on_ray_with_a_placement_group_for_each_replica(job_settings, tmp_path):
    run(
        "launch/evaluate.py",
        *job_settings(
            "ray", "task.kind=choice", "ray.workers=1", "rollout.engine=deepspeed", "rollout.tensor_parallel=2"
        ),
    )
    assert_choices(details_in(tmp_path / "ray"))


@pytest.mark.parametrize("engine", ["vllm", "hf"])
def test_a_raw_adapter_runs_unmerged_and_a_wrong_one_is_an_error(run_job, tmp_path, engine, capfd):
    model = peft.get_peft_model(tiny.model(), peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear")).eval()
    tiny.perturb(model, 0.1)
    torch.save(peft.get_peft_model_state_dict(model), tmp_path / "a.pt")
    settings = (f"rollout.engine={engine}", f"model.adapter={tmp_path}/a.pt", "model.lora.alpha=12")
    assert_generated(run_job(generate, "out.jsonl", *settings), model)
    assert ("as a runtime adapter" in capfd.readouterr().out) == (engine == "vllm" and not tiny.ON_GPU)
    torch.save({"other.lora_A.weight": torch.ones(2, 2)}, tmp_path / "a.pt")
    with pytest.raises(UserError, match="no place for other"):
        run_job(generate, "wrong.jsonl", *settings)


def test_samples_columns_parquet_and_long_prompts(run_job, capfd):
    settings = (
        "rollout.temperature=1",
        "rollout.samples=3",
        "data.keep=id",
        "data.max_prompt_tokens=20",
        "generate.strip_think=true",
    )
    rows = run_job(generate, "out.parquet", *settings)
    assert [(row["id"], len(set(row["responses"]))) for row in rows] == [(0, 3), (1, 3), (2, 3), (3, 0), (4, 3)]
    assert (
        set(rows[0]) == {"id", "responses", "raw_responses", "finish"}
        and "1 rows have no responses" in capfd.readouterr().out
    )
    assert (
        run_job(generate, "out.parquet", *settings) == rows == run_job(generate, "out.jsonl", *settings, "task.chunk=9")
    )


def test_thinking_is_cut_and_answers_are_parsed(run_job, tmp_path):
    """The whole answer is one token, which the model always picks."""
    text = '<think>{}</think>\n```json\n{"a": [1]}\n```'
    model, tokenizer = tiny.model("phi"), tiny.tokenizer()
    tokenizer.add_tokens([text])
    model.lm_head.bias.data[tokenizer.convert_tokens_to_ids(text)] = 100
    model.save_pretrained(tmp_path / "thinker")
    tokenizer.save_pretrained(tmp_path / "thinker")
    settings = (f"model.path={tmp_path}/thinker", "rollout.max_tokens=1", "generate.strip_think=true")
    (row,) = run_job(generate, "out.jsonl", *settings, "generate.parse=json", rows=ROWS[:1])
    assert (row["raw_responses"], row["parsed"]) == ([text], [{"a": [1]}]) and row["responses"][0].startswith("```")
    assert [parsed(t, "python") for t in ("{'a': (1, {2})}", "__import__('os')", "[" * 9999, "1e999")] == [
        {"a": [1, [2]]},
        None,
        None,
        None,
    ]


@pytest.mark.parametrize(
    ("job", "more", "message"),
    [
        ("generate", "rollout.samples=2", "would repeat one answer"),
        ("generate", "output={tmp}/in-out.jsonl", "is the input"),
        ("generate", "data.input={tmp}", "in the folder of the input"),
        ("generate", "output={tmp}/mine.jsonl", "is not this job's"),
        ("generate", "output={tmp}/done.jsonl rollout.max_tokens=9", "another job's results: rollout.max_tokens was 8"),
        ("generate", "data.input={tmp}/done.jsonl", "has responses already"),
        ("generate", "output={tmp}/out.csv", "must name a file"),
        ("generate", "data.input=null", "data.input is required"),
        ("generate", "data.keep=idd", "Did you mean 'id'"),
        ("generate", "model.adapter={tmp}/none", "does not exist"),
        ("score", "reward.fn=exact", "has no responses"),
        ("evaluate", "output={tmp}/e", "There is no reward"),
        ("evaluate", "output={tmp}/e task.kind=choice data.answer_key=id", "in-out.jsonl:4: the answer 3 is neither"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_overwritten(job_settings, run_job, tmp_path, capsys, job, more, message):
    if "done" in more:
        run_job(generate, "done.jsonl")
    tiny.write_lines(tmp_path / "mine.jsonl", ROWS)
    arguments = job_settings("out.jsonl", *more.format(tmp=tmp_path).split())
    before = {path: path.read_bytes() for path in tmp_path.glob("*.jsonl")}
    with pytest.raises(SystemExit) as stop:
        main([job, *arguments])
    assert stop.value.code == 2 and message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.glob("*.jsonl")} == before


@pytest.mark.parametrize(("kind", "scores"), [("best", [-1]), ("pairs", [-1, -3])])
def test_what_score_selects_can_be_scored_again(run_job, capfd, kind, scores):
    rows = [{"Question": "q", "responses": ["ccc", "a"]}]
    selected = run_job(score, "selected.jsonl", "reward.fn=length", f"score.write={kind}", rows=rows)
    assert "each row's best: -1.0000" in capfd.readouterr().out and not {"prompt", "rlhf_is_chat"} & set(selected[0])
    assert run_job(score, "again.jsonl", "reward.fn=length", rows=selected)[0]["scores"] == scores


def test_pairs_the_best_and_lmflow(run_job, job_settings, tmp_path, capfd):
    length = "reward.fn=length"
    pairs = [
        {"prompt": "p", "chosen": "a", "rejected": "ccc"},
        {"chosen": "It is long", "rejected": "It is x"},
        {"prompt": "p", "chosen": "c", "rejected": "d"},
    ]
    assert [row["scores"] for row in run_job(score, "pairs.jsonl", length, rows=pairs)] == [
        [-1, -3],
        [-5, -2],
        [-1, -1],
    ]
    assert "Preference accuracy: 0.3333 over 3 pairs; 1 ties" in capfd.readouterr().out
    assert [
        row["response"]
        for row in run_job(score, "best.jsonl", length, "reward.weight=-1", "score.write=best", rows=ANSWERED)
    ] == ["a", *["a longer one"] * 2]
    assert [
        (r["chosen"], r["rejected"]) for r in run_job(score, "made.parquet", length, "score.write=pairs", rows=ANSWERED)
    ] == [("a", "a longer one")] * 2
    instances = [{"input": "19 + 4?", "output": ["23", "2"]}, {"input": "?", "output": []}]
    (tmp_path / "lmflow.json").write_text(json.dumps({"type": "text_to_textlist", "instances": instances}))
    score(load_config(None, job_settings("scored.json", length, f"data.input={tmp_path}/lmflow.json")))
    instances[0]["output"] = [{"score": -2, "text": "23"}, {"score": -1, "text": "2"}]
    assert json.loads((tmp_path / "scored.json").read_text()) == {
        "type": "text_to_scored_textlist",
        "instances": instances,
    }


def test_losses_perplexity_in_windows_and_few_shot(run_job, tmp_path):
    model, rows = tiny.model(), [{"prompt": "Say: ", "target": ["one", "three"]}, {"prompt": "A", "target": "cat"}]
    (result,) = run_job(evaluate, "loss", "task.kind=loss", rows=rows)
    expected = [
        [-plain_logprob(model, "Say:", t) / len(t) for t in (" one", " three")],
        [-plain_logprob(model, "A", " cat") / 4],
    ]
    assert result["loss"] == pytest.approx((sum(expected[0]) / 2 + expected[1][0]) / 2, abs=1e-5)

    (result,) = run_job(evaluate, "whole", "task.kind=perplexity", rows=[{"text": "héllo"}, {"text": "to"}])
    assert result["byte_perplexity"] == pytest.approx(
        math.exp(-(plain_logprob(model, "", "héllo") + plain_logprob(model, "", "to")) / 8)
    )
    (result,) = run_job(
        evaluate,
        "windows",
        "task.kind=perplexity",
        "data.max_prompt_tokens=5",
        "rollout.max_tokens=1",
        rows=[{"text": "012345"}],
    )
    ids = tiny.tokenizer().encode("012345")
    last = tiny.plain_logprobs(model, tiny.Trajectory(ids[2:5], ids[5:], [True] * 2, [], "eos")).sum().item()
    assert result["token_perplexity"] == pytest.approx(math.exp(-(plain_logprob(model, "", "0123") + last) / 6))

    rows = [{"prompt": prompt, "target": "t"} for prompt in ("p", "q", "rrrrrrrr")]
    run_job(evaluate, "shots", "task.kind=loss", "task.shots=2", "data.max_prompt_tokens=10", rows=rows)
    contexts = ["q t\n\np", "p t\n\nq", "p t\n\nrrrrrrrr"]  # each has room for one example, which is never itself
    assert [d["loss_sum"][0] for d in tiny.read_lines(details_in(tmp_path / "shots"))] == pytest.approx(
        [-plain_logprob(model, c, " t") for c in contexts], abs=1e-4
    )


@pytest.mark.parametrize(
    ("context", "text", "scored"), [("x ", "y", " y"), ("xa", "b", "ab"), ("xa", "bc", "abc"), ("x", "", "x")]
)
def test_a_continuation_always_has_a_scored_token(context, text, scored):
    ids, first, *_ = continuation(tiny.tokenizer(), context, text, False)
    assert tiny.tokenizer().decode(ids[first:]) == scored


def test_accuracy_pass_at_k_and_standard_errors(run_job):
    result = summarize([{"scores": [1, 0, 0, 0]}, {"scores": [0, 0, 0, 0]}, {"scores": [1, 1, 0, 1]}])
    assert [result[key] for key in ("accuracy", "pass@2", "pass@4")] == pytest.approx([1 / 3, 0.5, 2 / 3])
    assert result["accuracy_stderr"] == pytest.approx(torch.tensor([0.25, 0, 0.75]).std().item() / 3**0.5)
    assert "accuracy" not in summarize([{"scores": [0.5]}])
    texts = greedy(tiny.model(), tiny.tokenizer())
    rows = [
        {"prompt": prompt, "answer": text if n else "no"}
        for n, (prompt, text) in enumerate(zip(tiny.PROMPTS, texts, strict=True))
        if text.strip()
    ]
    assert run_job(evaluate, "graded", "reward.fn=exact", rows=rows)[0]["accuracy"] == pytest.approx(1 - 1 / len(rows))


def test_a_colossal_eval_file_goes_in_and_comes_out(job_settings, tmp_path):
    sample = {"dataset": "toy", "instruction": "Pick.", "input": "Which? ", "output": ["earlier"], "target": "B"}
    asked = {
        "calculate_loss": True,
        "all_classes": ["A", "B"],
        "max_new_tokens": 4,
        "few_shot_data": ["Head", "One: A", "x" * 200],
    }
    document = {
        "test": {
            "Sums": {"inference_kwargs": asked, "data": [sample]},
            "Texts": {"inference_kwargs": {"pretrain": True}, "data": [sample]},
        }
    }
    (tmp_path / "colossal.json").write_text(json.dumps(document))
    evaluate(load_config(None, job_settings("out", f"data.input={tmp_path}/colossal.json")))
    written = json.loads(next((tmp_path / "out").glob("[!.]*.json")).read_text())["test"]
    (answered,) = written["Sums"]["data"]
    (whole,) = written["Texts"]["data"]
    model = tiny.model()
    context = "Head\n\nOne: A\n\nWhich?"
    assert answered["output"] == ["earlier", *greedy(model, tiny.tokenizer(), [context + " "], 4)]
    assert answered["logits_over_choices"] == pytest.approx(
        {c: plain_logprob(model, context, f" {c}") for c in "AB"}, abs=1e-4
    )
    assert (answered["loss"], answered["token_num"]) == (
        [pytest.approx(-answered["logits_over_choices"]["B"] / 2)],
        [2],
    )
    assert (whole["loss_sum"], whole["byte_num"]) == (
        [pytest.approx(-plain_logprob(model, "", "Pick.\n\nWhich? "))],
        [14],
    )


@pytest.mark.wide
@pytest.mark.parametrize("engine", ["vllm", "hf"])
def test_a_sweep_swaps_every_kind_of_checkpoint_into_one_engine(job_settings, model_folder, tmp_path, capfd, engine):
    run_folder, models = tmp_path / "theirs", {step: tiny.model(seed=step) for step in (2, 9, 10)}
    models[2].save_pretrained(run_folder / "checkpoint-2", max_shard_size="100KB")
    tiny.tokenizer().save_pretrained(run_folder / "checkpoint-2")
    for step in (9, 10):
        models[step].config.save_pretrained(run_folder / f"checkpoint-{step}")
        torch.save(models[step].state_dict(), run_folder / f"checkpoint-{step}/pytorch_model.bin")
    os.truncate(run_folder / "checkpoint-9/pytorch_model.bin", 1000)
    for step in (30, 100):
        base = transformers.AutoModelForCausalLM.from_pretrained(model_folder())
        models[step] = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear")).eval()
        tiny.perturb(models[step], 0.1)
        models[step].save_pretrained(run_folder / f"checkpoint-{step}")
    (run_folder / "checkpoint-100/trainer_state.json").write_text(
        '{"global_step": 100, "best_model_checkpoint": "/old/checkpoint-10"}'
    )
    settings = (f"model.path={run_folder}", "task.kind=choice", f"rollout.engine={engine}")
    with pytest.raises(SystemExit):
        main(["evaluate", *job_settings("swept", *settings)])
    shown = capfd.readouterr()
    assert (
        "checkpoint-9 is skipped" in shown.out
        and "checkpoint-9 could not" in shown.err
        and shown.out.count("Engine: ") == 1
    )
    assert [result["step"] for result in tiny.read_lines(tmp_path / "swept/results.jsonl")] == [2, 10, 30, 100]
    for step in (2, 10, 30, 100):
        assert_choices(tmp_path / f"swept/checkpoint-{step}.jsonl", models[step])
    assert (tmp_path / "swept/results.png").stat().st_size > 1000
    for sweep, steps in {"best": [10], "latest": [100], "checkpoint-1*": [10, 100]}.items() if engine == "hf" else ():
        evaluate(load_config(None, job_settings("some", *settings, f"task.sweep={sweep}")))
        assert [result["step"] for result in tiny.read_lines(tmp_path / "some/results.jsonl")] == steps
        shutil.rmtree(tmp_path / "some")


def test_a_sweep_of_our_own_run_goes_on_as_the_run_does(make_trainer, run_job, tmp_path, capfd):
    for steps in (2, 3):
        make_trainer("checkpoint.every=1", "model.lora.rank=2", f"train.steps={steps}", f"output={tmp_path}/ours").fit()
        results = run_job(
            evaluate, "swept", f"model.path={tmp_path}/ours", "task.kind=perplexity", "wandb.mode=offline"
        )
    assert len({result["byte_perplexity"] for result in results}) == 3 and "5/5 rows" in capfd.readouterr().out
    assert any(b"eval/byte_perplexity" in path.read_bytes() for path in tmp_path.glob("swept/wandb/*/*.wandb"))


@pytest.mark.cpu_only("make gpu runs the kernels themselves")
def test_injected_layers_generate_as_the_model_does(run_job, model_folder, monkeypatch):
    """DeepSpeed's own layers, on the plain versions of their kernels that it has for devices without them."""
    from deepspeed.ops.transformer.inference.op_binding.base import BaseOp

    monkeypatch.setattr(BaseOp, "inference_module", object())
    monkeypatch.setattr("rlhf.inference.deepspeed.groups", SimpleNamespace(device=lambda: torch.device("cuda")))
    model, rows = f"model.path={model_folder('gpt2')}", [{"prompt": prompt} for prompt in tiny.PROMPTS]
    injection = ("rollout.engine=deepspeed", "rollout.deepspeed.replace_with_kernel_inject=true")
    expected = run_job(generate, "hf.jsonl", model, rows=rows)
    assert run_job(generate, "out.jsonl", model, *injection, "task.chunk=4", rows=rows) == expected
