"""The batch jobs, each beside the plain way of doing the same.

    python benchmarks/batch.py {generate,score,sweep,memory} ...

generate and score leave out both sides' start-up. sweep and memory measure whole processes.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from speed import made_up_rows

from rlhf import load_config
from rlhf.utils.launcher import tune_process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def written(path: Path, rows: object) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def in_turns(rounds: int = 2, **sides: Callable[[int], object]) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(rounds):
        for name, side in sides.items():
            start = time.perf_counter()
            side(number)
            seconds[name].append(time.perf_counter() - start)
    ours, plain = map(statistics.median, seconds.values())
    listed = "; ".join(f"{name} {', '.join(f'{s:.1f}' for s in times)} s" for name, times in seconds.items())
    print(f"RESULT {listed}: {plain / ours:.2f}x")


def once(function: Callable) -> Callable:
    """Its first result, every time: so that a job's second run finds its model loaded."""
    results = []
    return lambda *args, **kwargs: results[0] if results else results.append(function(*args, **kwargs)) or results[0]


def generate(folder: Path) -> None:
    from rlhf.jobs import generate as job

    prompts = [question for question, _ in made_up_rows(32)]
    settings = [f"model.path={MODEL}", "rollout.engine=vllm", "rollout.samples=4", "rollout.max_tokens=64"]
    job._GenerateWorker = worker = once(job._GenerateWorker)
    job.Prompter = once(job.Prompter)  # which loads the tokenizer

    def ours(name: object, count: int = len(prompts)) -> None:
        source = written(folder / f"in-{name}.jsonl", ({"prompt": prompt} for prompt in prompts[:count]))
        job.generate(load_config(None, [*settings, f"data.input={source}", f"output={folder}/out-{name}.jsonl"]))
        worker()._model.engine.reset_prefix_cache()

    ours("warm-up", 1)
    import vllm

    from rlhf.inference.vllm_cpu_compat import without_needless_compiling

    llm = worker()._model.engine.llm  # the same engine, so the same options

    def bare(_: int) -> None:
        with without_needless_compiling(llm):
            llm.generate(prompts, vllm.SamplingParams(n=4, max_tokens=64), use_tqdm=False)
        llm.reset_prefix_cache()

    in_turns(3, job=ours, bare=bare)


def score(folder: Path) -> None:
    import torch
    import transformers

    from rlhf.jobs import score as job
    from rlhf.rewards import classifier

    generator, words = random.Random(0), " ".join(question for question, _ in made_up_rows(20)).split()
    texts = [" ".join(words[: min(int(generator.lognormvariate(3.5, 0.8)) + 2, 400)]) for _ in range(160)]
    source = written(
        folder / "in.jsonl", ({"prompt": "-", "responses": texts[n : n + 4]} for n in range(0, len(texts), 4))
    )
    settings = [f"data.input={source}", f"reward.model={CLASSIFIER}", "reward.label=POSITIVE", "reward.input=response"]
    classifier.HfClassifier = loaded = once(classifier.HfClassifier)
    job.score(load_config(None, [*settings, f"output={folder}/warm-up.jsonl"]))
    model, tokenizer = loaded().model, transformers.AutoTokenizer.from_pretrained(CLASSIFIER)

    @torch.no_grad()
    def unsorted(_: int) -> None:
        for start in range(0, len(texts), 16):
            model(
                **tokenizer(texts[start : start + 16], padding=True, return_tensors="pt").to(model.device)
            ).logits.tolist()

    in_turns(job=lambda n: job.score(load_config(None, [*settings, f"output={folder}/{n}.jsonl"])), unsorted=unsorted)


def command(*words: object) -> float:
    """Runs it, and returns its peak resident size in GB."""
    process = subprocess.Popen([sys.executable, "-m", "rlhf", *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss * 1024 / 1e9


def sweep(folder: Path) -> None:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    for step in range(1, 6):
        for parameter in model.parameters():
            parameter.data *= 1.01
        model.save_pretrained(folder / f"run/checkpoint-{step}")
        tokenizer.save_pretrained(folder / f"run/checkpoint-{step}")
    source = written(folder / "in.jsonl", ({"prompt": q, "target": a[-4:]} for q, a in made_up_rows(12)))
    settings = ("evaluate", f"data.input={source}", "task.kind=loss", "rollout.engine=vllm", "wandb.mode=disabled")
    in_turns(
        1,
        sweep=lambda _: command(*settings, f"model.path={folder}/run", f"output={folder}/all"),
        one_each=lambda _: [
            command(*settings, f"model.path={folder}/run/checkpoint-{n}", f"output={folder}/{n}") for n in range(1, 6)
        ],
    )


def memory(folder: Path) -> None:
    from rlhf.models.toy import save_toy_model

    save_toy_model(folder / "model", width=32, layers=1)
    jobs = {
        "generate": (f"model.path={folder}/model", "rollout.engine=hf", "rollout.max_tokens=1"),
        "score": ("reward.fn=exact", "data.prompt_key=prompt"),
    }
    for name, settings in jobs.items():
        peaks = []
        for count in (10_000, 100_000):
            extra = {"responses": ["1", "2"]} if name == "score" else {}
            source = written(
                folder / "in.jsonl",
                ({"prompt": f"Row {n}", "answer": "1", "note": "x" * 1000} | extra for n in range(count)),
            )
            peaks.append(command(name, *settings, f"data.input={source}", f"output={folder}/{name}-{count}.jsonl"))
        print(f"RESULT {name}: {peaks[0]:.3f} GB at 10,000 rows of 1 kB, {peaks[1]:.3f} GB at 100,000")


if __name__ == "__main__":
    tune_process()
    for name in sys.argv[1:] or sys.exit(__doc__):
        with tempfile.TemporaryDirectory() as scratch:
            {"generate": generate, "score": score, "sweep": sweep, "memory": memory}[name](Path(scratch))
