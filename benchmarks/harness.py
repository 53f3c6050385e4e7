"""Choice log-probabilities and byte perplexity beside lm-eval's, in float32. Needs `pip install lm-eval`.

    python benchmarks/harness.py CHOICES.jsonl TEXTS.jsonl [key=value ...]

CHOICES has question, choices and answer (an index). TEXTS has text.
"""

import json
import sys
import tempfile
from pathlib import Path

from rlhf import load_config
from rlhf.utils.launcher import tune_process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def ours(kind: str, source: str, overrides: list[str]) -> tuple[dict, list[dict]]:
    from rlhf.jobs.evaluate import evaluate

    with tempfile.TemporaryDirectory() as folder:
        words = [f"model.path={MODEL}", "model.dtype=float32", f"data.input={source}", f"task.kind={kind}"]
        evaluate(load_config(None, [*words, f"output={folder}", "wandb.mode=disabled", *overrides]))
        result, details = (
            Path(folder, f"{name}.jsonl").read_text().splitlines() for name in ("results", Path(MODEL).name)
        )
    return json.loads(result[0]), list(map(json.loads, details))


def theirs(choices: str, texts: str) -> dict:
    import lm_eval
    from lm_eval.tasks import TaskManager

    def task(name: str, source: str, metrics: list[str], **settings: str) -> dict:
        where = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": source}}, "test_split": "test"}
        return {"task": name, "metric_list": [{"metric": metric} for metric in metrics], **where, **settings}

    tasks = [
        task(
            "choice",
            choices,
            ["acc", "acc_norm"],
            output_type="multiple_choice",
            doc_to_text="question",
            doc_to_choice="choices",
            doc_to_target="answer",
        ),
        task(
            "text",
            texts,
            ["byte_perplexity"],
            output_type="loglikelihood_rolling",
            doc_to_text="",
            doc_to_target="text",
        ),
    ]
    arguments = {"pretrained": MODEL, "dtype": "float32"}
    return lm_eval.simple_evaluate(
        "hf", arguments, tasks=tasks, device="cpu", batch_size=8, task_manager=TaskManager(include_defaults=False)
    )


def main(choices: str, texts: str, *overrides: str) -> None:
    tune_process()
    (chosen, details), (read, _) = ours("choice", choices, list(overrides)), ours("perplexity", texts, list(overrides))
    peer = theirs(choices, texts)
    samples = sorted(peer["samples"]["choice"], key=lambda sample: sample["doc_id"])
    pairs = [
        (own, other[0])
        for detail, sample in zip(details, samples, strict=True)
        for own, other in zip(detail["logprobs"], sample["filtered_resps"], strict=True)
    ]
    print(
        f"RESULT {len(pairs)} choice log-probabilities differ by at most "
        f"{max(abs(a / b - 1) for a, b in pairs):.1e}, relative"
    )
    for name, own, other in (
        ("accuracy", chosen["accuracy"], peer["results"]["choice"]["acc,none"]),
        ("normalised accuracy", chosen["accuracy_normalized"], peer["results"]["choice"]["acc_norm,none"]),
        ("byte perplexity", read["byte_perplexity"], peer["results"]["text"]["byte_perplexity,none"]),
    ):
        print(f"RESULT {name}: {own:.7f}, and lm-eval {other:.7f}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 else sys.exit(__doc__)
