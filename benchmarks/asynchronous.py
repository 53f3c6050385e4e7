"""Asynchronous rollouts beside synchronous ones, on the same prompts.

    python benchmarks/asynchronous.py --output runs/asynchronous [heavy environment even dedicated reward judge] [k=v]

Each run is a process of its own. One that has finished is reported, and not run again.
"""

import argparse
import asyncio
import http.server
import json
import math
import random
import statistics
import subprocess
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlhf import Environment, Step

HERE = Path(__file__).resolve()
COMMON = [
    *("model.path=HuggingFaceTB/SmolLM2-135M-Instruct", f"reward.fn={HERE}:varied", "wandb.mode=disabled"),
    *("rollout.engine=vllm", "rollout.vllm.enforce_eager=true", "train.compile=false", "checkpoint.every=0"),
]
PLACES = ("France", "Japan", "Italy", "Egypt", "Spain", "Canada", "Peru", "India", "Norway", "Chile", "Greece", "Cuba")
EXAMPLE = [{"role": "user", "content": "What is the capital of Kenya?"}, {"role": "assistant", "content": "Nairobi."}]
STORY = "Write a long story about a lighthouse in {}."
# Of 16 prompts, 11 ask for a word, 2 for a sentence, 2 for a paragraph and 1 for a story.
MIXED = ["What is the capital of {}?"] * 11 + ["Describe {} in one sentence."] * 2
MIXED += ["Write a short paragraph about the food of {}."] * 2 + [STORY]


def varied(completion_ids: list[list[int]]) -> list[float]:
    """Random, so that no group has zero variance and every sample is trained on."""
    return [random.random() for _ in completion_ids]


def quick(solution_str: str) -> float:
    return random.random()


def waits(solution_str: str) -> float:
    time.sleep(1)
    return random.random()


async def awaits(solution_str: str) -> float:
    await asyncio.sleep(1)
    return random.random()


class Slow(Environment):
    """Each turn takes from 0.1 to 10 s, evenly on a log scale."""

    def step(self, action: str) -> Step:
        time.sleep(math.exp(random.SystemRandom().uniform(math.log(0.1), math.log(10))))
        return Step("Go on.")


WORKLOADS = {
    "heavy": (MIXED, "rollout.prompts=8 rollout.samples=4 rollout.max_tokens=512 train.steps=12"),
    "environment": (
        [STORY],
        f"rollout.prompts=4 rollout.samples=4 rollout.max_tokens=96 train.steps=12 env.path={HERE}:Slow "
        "env.max_turns=3 env.turn_tokens=8 data.max_prompt_tokens=128",
    ),
    "even": ([STORY], "rollout.prompts=4 rollout.samples=8 rollout.max_tokens=64 train.steps=6"),
    "reward": (MIXED, "rollout.prompts=8 rollout.samples=4 rollout.max_tokens=64 train.steps=16"),
    "judge": (MIXED, "rollout.prompts=8 rollout.samples=4 rollout.max_tokens=64 train.steps=16"),
    "dedicated": ([STORY], "rollout.prompts=4 rollout.samples=3 rollout.max_tokens=224 train.steps=8"),
}


def read_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def train(name: str, staleness: int, output: Path, overrides: list[str], label: str = "") -> Path:
    asked, settings = WORKLOADS[name]
    folder, data = output / f"{name}-{staleness}{label}", output / f"{name}.jsonl"
    chats = [[*EXAMPLE, {"role": "user", "content": text.format(place)}] for place in PLACES for text in asked]
    data.write_text("".join(json.dumps({"prompt": chat}) + "\n" for chat in chats))
    words = [*COMMON, *settings.split(), f"data.train={data}", f"output={folder}", f"rollout.max_staleness={staleness}"]
    launcher = [sys.executable]
    if name == "dedicated":
        launcher += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        words.append("rollout.dedicated_ranks=1")
    if not (folder / "final").exists():
        subprocess.run([*launcher, "-m", "rlhf", "grpo", *words, *overrides], check=True)
    return folder


def mean(rows: list[dict], *keys: str) -> float:
    return statistics.fmean(sum(row.get(key, 0) for key in keys) for row in rows)


def show_colocated(name: str, folders: dict[int, Path]) -> None:
    """Over the whole run, from the first prompt's start to the last update, so that no work is left out."""
    rates = {}
    for staleness, folder in folders.items():
        rows = read_lines(folder / "metrics.jsonl")
        lengths = [each["tokens"] for row in rows for each in read_lines(folder / f"rollouts/step-{row['step']}.jsonl")]
        rates[staleness] = sum(lengths) / sum(row["time/step"] for row in rows)
        centiles = statistics.quantiles(lengths, n=100)
        phases = ", ".join(f"{key} {mean(rows, f'time/{key}'):.1f}" for key in ("switch", "generate", "wait", "train"))
        print(
            f"RESULT {name}, staleness {staleness}: {rates[staleness]:.1f} tokens a second, "
            f"{rates[staleness] / rates[min(rates)]:.2f}x; a step {mean(rows, 'time/step'):.1f} s ({phases}); "
            f"{sum(lengths)} tokens; lengths at 50%, 90% and 99%: {centiles[49]:.0f}, {centiles[89]:.0f}, "
            f"{centiles[98]:.0f}; largest gap {max(row['sync/logprob_gap'] for row in rows):.3f}"
        )


def show_dedicated(folders: dict[int, Path]) -> None:
    """At staleness 0 the sides take turns, which times each alone. The first and last steps are left out."""
    in_turns = read_lines(folders[0] / "metrics.jsonl")[1:]
    generating, training = mean(in_turns, "time/wait"), mean(in_turns, "time/train", "time/reward")
    print(f"RESULT dedicated, alone: generating {generating:.1f} s, training {training:.1f} s")
    for staleness, folder in folders.items():
        rows = read_lines(folder / "metrics.jsonl")
        steady = rows[staleness + 1 : len(rows) - staleness]
        step = mean(steady, "time/step")
        print(
            f"RESULT dedicated, staleness {staleness}: a step {step:.1f} s, {step / max(generating, training):.2f}x "
            f"the slower side, over {len(steady)} steps; the sync {mean(steady, 'time/switch'):.1f} s; training waits "
            f"{mean(steady, 'time/wait'):.1f} s, and generation {mean(steady, 'time/engines_wait'):.1f} s; "
            f"the training pass {mean(steady, 'time/train'):.1f} s"
        )


def show_slow_rewards(staleness: int, output: Path, overrides: list[str]) -> None:
    """Sets rewards of one sample, two of which wait a second, beside a function of a batch that takes no time."""
    seconds = {}
    for reward in ("varied", "quick", "waits", "awaits"):
        folder = train("reward", staleness, output, [f"reward.fn={HERE}:{reward}", *overrides], f"-{reward}")
        rows = read_lines(folder / "metrics.jsonl")
        seconds[reward] = step = mean(rows, "time/step")
        print(
            f"RESULT reward {reward}, staleness {staleness}: a step {step:.2f} s, of which "
            f"{mean(rows, 'time/reward'):.2f} s waiting for rewards; {1 - seconds['varied'] / step:.1%} lost"
        )


@contextmanager
def judge_server(seconds: float) -> Iterator[str]:
    """Yields the URL of a judge that waits, and whose score follows from the question alone."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            verdict = json.dumps({"score": zlib.crc32(self.rfile.read(int(self.headers["content-length"]))) % 11})
            time.sleep(seconds)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": verdict}}]}).encode())

        def log_message(self, *_: object) -> None:
            pass

    http.server.ThreadingHTTPServer.request_queue_size = 256
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def show_slow_judge(staleness: int, output: Path, overrides: list[str]) -> None:
    """Sets a judge that takes a second a call beside one that takes none, twice in turns, on the same samples."""
    steps: dict[int, list[float]] = {0: [], 1: []}
    for number, seconds in enumerate((0, 1, 1, 0)):
        with judge_server(seconds) as url:
            keys = ["reward.fn=null", f"reward.judge={url}", "reward.rubric=Good?", *overrides]
            rows = read_lines(train("judge", staleness, output, keys, f"-{number}") / "metrics.jsonl")
        steps[seconds].append(mean(rows, "time/step"))
        print(
            f"RESULT judge of {seconds} s: a step {steps[seconds][-1]:.2f} s, {mean(rows, 'time/reward'):.2f} s waiting"
        )
    print(f"RESULT judge, staleness {staleness}: {1 - sum(steps[0]) / sum(steps[1]):.1%} lost")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORKLOAD or key=value")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--staleness", default="2", help="the bounds to set beside 0, such as 1,2,4")
    arguments = parser.parse_intermixed_args()
    overrides = [word for word in arguments.words if "=" in word]
    names = [word for word in arguments.words if "=" not in word] or list(WORKLOADS)
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name in names:
        bounds = [0, *map(int, arguments.staleness.split(","))]
        if name in ("reward", "judge"):
            (show_slow_rewards if name == "reward" else show_slow_judge)(bounds[1], arguments.output, overrides)
            continue
        folders = {bound: train(name, bound, arguments.output, overrides) for bound in bounds}
        if name == "dedicated":
            show_dedicated(folders)
        else:
            show_colocated(name, folders)


if __name__ == "__main__":
    main()
