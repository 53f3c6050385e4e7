"""Kill a run with SIGKILL at random moments, resume it, and compare it with a run that was left alone.

    python benchmarks/kill_resume.py [--kills 20] [--ranks 1] [key=value ...]

Every other kill waits for a save to begin. With several ranks it is torchrun that is killed.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

STEPS = 8


def settings(folder: Path, name: str) -> list[str]:
    """PPO with everything that has state: a critic, an adaptive KL coefficient, a schedule, and a random reward."""
    return [
        *(f"output={folder / name}", f"model.path={folder}/model", f"critic.path={folder}/model"),
        *("data.train=builtin:reviews", "data.eval=builtin:reviews-eval", f"reward.fn={folder}/noisy.py:reward"),
        *("rollout.engine=hf", "rollout.prompts=6", "rollout.max_tokens=8", "eval.every=3", "eval.max_tokens=2"),
        *("algo.kl_coef=0.1", "algo.kl_target=0.1", "algo.kl_horizon=20", "train.minibatches=2", "train.lr=1e-3"),
        *(
            f"train.steps={STEPS}",
            "train.schedule=cosine",
            "checkpoint.every=2",
            "checkpoint.keep=1",
            "wandb.mode=disabled",
        ),
    ]


def train(words: list[str]) -> None:
    from rlhf.cli.main import main

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    main(["ppo", *words])


class Run:
    def __init__(self, words: list[str], ranks: int) -> None:
        self.wait: Callable[[], int | None]
        if ranks > 1:
            torchrun = [
                "-m",
                "torch.distributed.run",
                "--standalone",
                "--local-addr=127.0.0.1",
                f"--nproc-per-node={ranks}",
            ]
            launcher = subprocess.Popen(
                [sys.executable, *torchrun, "-m", "rlhf", "ppo", *words], stdout=subprocess.DEVNULL
            )
            self.process, self.wait = psutil.Process(launcher.pid), launcher.wait
        else:  # forked from a server that has done the imports, which would otherwise take most of the time
            forked = multiprocessing.get_context("forkserver").Process(target=train, args=(words,))
            forked.start()
            self.process, self.wait = psutil.Process(forked.pid), lambda: forked.join() or forked.exitcode

    def until(self, reached: Callable[[], object]) -> None:
        while not reached() and is_alive(self.process):
            time.sleep(0.001)

    def kill(self) -> bool:
        """False if the run had ended by itself."""
        ranks = []
        with suppress(psutil.NoSuchProcess):
            ranks = self.process.children()
            self.process.send_signal(signal.SIGKILL)
        status = self.wait()
        time.sleep(0.5 * bool(ranks))
        if any(map(is_alive, ranks)):
            sys.exit("A rank outlived its launcher.")
        return status == -signal.SIGKILL


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def is_saving(run: Path) -> bool:
    with suppress(FileNotFoundError):  # renamed as it was being listed
        return any(run.glob(".*[0-9l].partial/*"))
    return False


def outcome(run: Path) -> tuple[bytes, list[dict]]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    metrics = [{key: value for key, value in row.items() if not key.startswith(("time/", "memory/"))} for row in rows]
    return next((run / "final").glob("*.safetensors")).read_bytes(), metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=1)
    arguments = parser.parse_intermixed_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # the model is tiny
    multiprocessing.set_forkserver_preload(["rlhf.train.trainer", "rlhf.models.toy", "deepspeed", "matplotlib.figure"])
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(compare(Path(scratch), arguments))


def prepare(folder: Path) -> None:
    from rlhf.models.toy import save_toy_model

    save_toy_model(folder / "model", width=128, layers=2)
    noisy = "import random\n\ndef reward(completion_ids):\n"
    (folder / "noisy.py").write_text(noisy + "    return [sum(ids) % 7 + random.random() for ids in completion_ids]\n")


def compare(folder: Path, arguments: argparse.Namespace) -> int:
    def start(name: str) -> Run:
        run = Run(settings(folder, name) + arguments.overrides, arguments.ranks)
        run.until((folder / name / "evals").exists)
        return run

    maker = multiprocessing.get_context("forkserver").Process(target=prepare, args=(folder,))
    maker.start()
    maker.join()
    run, began = start("unbroken"), time.monotonic()
    run.until((folder / "unbroken/final").exists)
    seconds = time.monotonic() - began
    assert run.wait() == 0
    expected, generator, failures = outcome(folder / "unbroken"), random.Random(0), 0
    assert [row["step"] for row in expected[1]] == list(range(1, STEPS + 1))
    for number in range(arguments.kills):
        for attempt in itertools.count():  # until the kill comes before the run's end
            name = f"killed-{number}-{attempt}"
            run, output = start(name), folder / name
            time.sleep(generator.uniform(0, 0.8 * seconds / (1 + attempt)))
            if number % 2:
                run.until(partial(is_saving, output))
                time.sleep(generator.uniform(0, 0.01))
            if run.kill():
                break
            assert attempt < 5, "Runs end before they can be killed."
        steps = (output / "metrics.jsonl").read_bytes().count(b"\n") if (output / "metrics.jsonl").exists() else 0
        where = f"after step {steps}" + (", in a save" if any(output.glob(".*.partial/")) else "")
        is_same = start(name).wait() == 0 and outcome(output) == expected
        failures += not is_same
        print(f"kill {number + 1}, {where}: {'bit-equal' if is_same else 'DIFFERS'}", flush=True)
    print(f"{arguments.kills - failures} of {arguments.kills} resumed runs equal the unbroken one")
    return int(failures > 0)


if __name__ == "__main__":
    main()
