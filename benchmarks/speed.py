"""This product beside TRL, in turns, on the same GRPO steps.

    python benchmarks/speed.py [--prompts FILE] [--workloads short,long] [--output runs/bench]

FILE is any prompts file that the product reads; worked examples come from its answers. Without it, word problems are
made up. Each measurement is a process of its own and is kept in the output folder, so a cut run goes on.
"""

import argparse
import json
import platform
import random
import statistics
import subprocess
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path

WARM_UP_STEPS = 1


@dataclass(frozen=True)
class Workload:
    questions: int = 4
    samples: int = 8
    tokens: int = 64
    shots: int = 0
    kl_coef: float = 0.0
    lora: int = 0
    algorithm: str = "grpo"
    rounds: int = 1
    target: float | None = None
    peer: str = "trl-best"


WORKLOADS = {
    "short": Workload(rounds=3, target=2),
    "long": Workload(shots=4, target=5),
    "kl": Workload(kl_coef=0.04, target=2),
    "lora": Workload(lora=16, target=2),
    "answers": Workload(questions=2, tokens=512, target=1.5),
    "ppo": Workload(algorithm="ppo", peer="plain"),
    "addition": Workload(questions=8, samples=4, tokens=16, rounds=3, target=2.5),  # a round is a seed
}


def made_up_rows(count: int) -> list[tuple[str, str]]:
    generator, rows = random.Random(0), []
    for _ in range(count):
        crates, each, sold, price = (generator.randint(3, 19) for _ in range(4))
        left = crates * each - min(sold, 9)
        question = (
            f"A stall gets {crates} crates of pears in the morning, with {each} pears in each crate. By noon "
            f"{min(sold, 9)} pears have gone bad and are thrown away. The rest sell for "
            f"${price} each. What does it take in?"
        )
        steps = (
            f"The crates hold {crates} * {each} = {crates * each} pears.\nThat leaves {crates * each} - "
            f"{min(sold, 9)} = {left} pears to sell."
        )
        rows.append(
            (question, f"{steps}\nThey bring in {left} * {price} = {left * price} dollars.\n#### {left * price}")
        )
    return rows


def write_prompts(path: Path, source: str | None, work: Workload, steps: int) -> None:
    from rlhf.config.schema import DataConfig
    from rlhf.data.columns import load_rows

    count = steps * work.questions
    rows = made_up_rows(5 * count)
    if source:
        found = load_rows([source], DataConfig(train=source), needs_answer=work.shots > 0)
        rows = [
            (row.content if isinstance(row.content, str) else row.content[-1]["content"], row.answer) for row in found
        ]
    with path.open("w") as file:
        for number in range(count):
            examples = [rows[(count + number * work.shots + shot) % len(rows)] for shot in range(work.shots)]
            text = "".join(f"Question: {q}\nAnswer: {a}\n\n" for q, a in examples) + "Question: " * bool(examples)
            print(json.dumps({"prompt": [{"role": "user", "content": text + rows[number % len(rows)][0]}]}), file=file)


def measure(side: str, name: str, number: int, work: Workload, arguments: argparse.Namespace, **more: object) -> dict:
    result = arguments.output / f"{name}.{side}.{number}.json"
    if not result.exists():
        print(f"{name}: {side}, round {number + 1}", file=sys.stderr, flush=True)
        steps, prompts = WARM_UP_STEPS + arguments.steps, arguments.output / f"{name}.prompts.jsonl"
        write_prompts(prompts, arguments.prompts, work, steps)
        job = asdict(work) | {"model": arguments.model, "prompts": str(prompts), "steps": steps, "seed": number}
        job |= {"side": side, "race": name == "addition", "result": str(result), **more}
        with result.with_suffix(".log").open("w") as log:
            command = [sys.executable, str(Path(__file__).with_name("sides.py")), json.dumps(job)]
            if subprocess.run(command, stdout=log, stderr=log, check=False).returncode:
                sys.exit(f"It failed: see {log.name}")
    return json.loads(result.read_text())


def run_workload(name: str, work: Workload, arguments: argparse.Namespace) -> dict[str, list[dict]]:
    sides = ["ours", work.peer, *(["trl-shipped"] if name in arguments.shipped.split(",") else [])]
    rounds: dict[str, list[dict]] = {side: [] for side in sides}
    for number in range(min(work.rounds, arguments.rounds)):
        rounds["ours"].append(ours := measure("ours", name, number, work, arguments))
        for side in sides[1 : 2 if number else None]:
            # The search is noisy, so workloads of one shape share its result.
            first = arguments.output / f"{'short' if name in ('kl', 'lora') else name}.{side}.0.json"
            best = json.loads(first.read_text()).get("micro_batch") if first.exists() else None
            rounds[side].append(
                measure(side, name, number, work, arguments, cache_bytes=ours["cache_bytes"], micro_batch=best)
            )
    return rounds


def table_rows(name: str, work: Workload, rounds: dict[str, list[dict]]) -> list[list[str]]:
    def timed(side: str, key: str) -> list[float]:
        if name == "addition":  # the whole race, from the first step
            return [sum(step[key] for step in run["steps"]) for run in rounds[side]]
        return [step[key] for run in rounds[side] for step in run["steps"][WARM_UP_STEPS:]]

    rows, ours = [], statistics.median(timed("ours", "step"))
    for side, runs in rounds.items():
        whole = timed(side, "step")
        note = f", by {runs[0]['micro_batch']}" if runs[0].get("micro_batch") else ""
        note += ", did not reach 0.5" * any(run.get("missed") for run in runs)
        ratio = f"{statistics.median(whole) / ours:.2f}x" + f" (target {work.target}x)" * (side == "trl-best")
        rows.append(
            [
                name,
                side + note,
                f"{statistics.median(whole):.1f} ({min(whole):.1f} to {max(whole):.1f}, n={len(whole)})",
                *(f"{statistics.median(timed(side, key)):.1f}" for key in ("switch", "generate", "train")),
                f"{statistics.median(timed(side, 'floor')):.1f}" if side == "ours" else "",
                f"{statistics.median(timed(side, 'tokens')):.0f}",
                f"{max(run['peak_gb'] for run in runs):.1f}",
                ratio * (side != "ours"),
            ]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", default=",".join(WORKLOADS))
    parser.add_argument("--shape", help="questions,samples,tokens: in place of each workload's own")
    parser.add_argument("--shipped", default="short", help="the workloads on which TRL is also run with its defaults")
    parser.add_argument("--steps", type=int, default=3, help="timed ones")
    parser.add_argument("--rounds", type=int, default=3, help="at most")
    parser.add_argument("--output", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    asked = json.dumps([arguments.prompts, arguments.model, arguments.shape, arguments.steps, processor()])
    record = arguments.output / "asked.json"
    if record.exists() and record.read_text() != asked:
        sys.exit(f"{arguments.output} holds measurements with other settings. Choose another --output.")
    record.write_text(asked)
    shape = (
        dict(zip(("questions", "samples", "tokens"), map(int, arguments.shape.split(",")), strict=True))
        if arguments.shape
        else {}
    )
    rows = [
        [
            "workload",
            "side",
            "step, s",
            "switch",
            "generate",
            "train",
            "its floor",
            "tokens",
            "peak GB",
            "ours is faster by",
        ]
    ]
    for name in arguments.workloads.split(","):
        work = replace(WORKLOADS[name], **shape)
        rounds = run_workload(name, work, arguments)
        rows += table_rows(name, work, rounds)
    ours = rounds["ours"][0]
    print(
        f"{processor()}, {ours['threads']} threads, {ours['dtype']}; a plain matrix product "
        f"does {ours['flops'] / 1e9:.0f} GFLOP/s\n"
    )
    for cells in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("| " + " | ".join(cells) + " |")


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor())


if __name__ == "__main__":
    main()
