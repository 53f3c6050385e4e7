"""This product beside TRL, in turns, on the same steps of GRPO, SFT, DPO and a reward model.

    python benchmarks/speed.py [--prompts FILE] [--workloads short,long] [--output runs/bench]

FILE is any prompts file that the product reads. Its first rows are asked as chat messages, and repeat if there are too
few. `long`, `sft`, `dpo` and `reward-model` need its answers too. Without it, word problems are made up.
Each measurement is a process of its own and is kept in the output folder, so a cut run goes on.
"""

import argparse
import hashlib
import json
import os
import platform
import random
import statistics
import subprocess
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from rlhf.config.schema import DataConfig
from rlhf.data.columns import load_rows
from rlhf.errors import UserError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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

    @property
    def is_supervised(self) -> bool:
        """If so, its questions are a step's examples or pairs."""
        return self.algorithm in ("sft", "dpo", "reward_model")


WORKLOADS = {
    "short": Workload(rounds=3, target=2.5),
    "long": Workload(shots=4, target=5),
    "kl": Workload(kl_coef=0.04, target=2),
    "lora": Workload(lora=16, target=2),
    "answers": Workload(questions=2, tokens=512, target=1.5),
    "ppo": Workload(algorithm="ppo", peer="plain"),
    "addition": Workload(questions=8, samples=4, tokens=16, rounds=3, target=2.5),  # a round is a seed
    "sft": Workload(questions=16, algorithm="sft", target=1),
    "dpo": Workload(shots=4, algorithm="dpo", target=1.5),
    "reward-model": Workload(shots=4, algorithm="reward_model", target=1.5),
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


def read_rows(arguments: argparse.Namespace) -> list[tuple[str, str]]:
    """Empty without a file."""
    if not arguments.prompts:
        return []
    config = DataConfig(train=arguments.prompts, prompt_key=arguments.prompt_key, answer_key=arguments.answer_key)
    answered = [name for name in arguments.workloads if WORKLOADS[name].shots or WORKLOADS[name].is_supervised]
    try:
        found = load_rows([arguments.prompts], config, needs_answer=bool(answered))
    except UserError as error:
        advice = str(error).replace("data.prompt_key", "--prompt-key")
        sys.exit(advice.replace("data.answer_key", f"--answer-key, or leave `{','.join(answered)}` out of --workloads"))
    return [(row.content if isinstance(row.content, str) else row.content[-1]["content"], row.answer) for row in found]


def write_prompts(path: Path, rows: list[tuple[str, str]], work: Workload, steps: int) -> None:
    count = steps * work.questions
    rows = rows or made_up_rows(5 * count)
    with path.open("w") as file:
        for number in range(count):
            examples = [rows[(count + number * work.shots + shot) % len(rows)] for shot in range(work.shots)]
            text = "".join(f"Question: {q}\nAnswer: {a}\n\n" for q, a in examples) + "Question: " * bool(examples)
            (question, answer), (_, other_answer) = rows[number % len(rows)], rows[(number + 1) % len(rows)]
            row = {"prompt": [{"role": "user", "content": text + question}]}
            if work.is_supervised:
                replies = (
                    {"completion": answer} if work.algorithm == "sft" else {"chosen": answer, "rejected": other_answer}
                )
                row |= {key: [{"role": "assistant", "content": reply}] for key, reply in replies.items()}
            print(json.dumps(row), file=file)


def measure(side: str, name: str, number: int, work: Workload, arguments: argparse.Namespace, **more: object) -> dict:
    result = arguments.output / f"{name}.{side}.{number}.json"
    if not result.exists():
        print(
            f"{name}: {side}, round {number + 1}; its log is {result.with_suffix('.log')}", file=sys.stderr, flush=True
        )
        steps, prompts = WARM_UP_STEPS + arguments.steps, arguments.output / f"{name}.prompts.jsonl"
        write_prompts(prompts, arguments.rows, work, steps)
        job = asdict(work) | {"model": arguments.model, "prompts": str(prompts), "steps": steps, "seed": number}
        job |= {"side": side, "race": name == "addition", "result": str(result), **more}
        with result.with_suffix(".log").open("w") as log:
            script = Path(__file__).with_name("supervised_sides.py" if work.is_supervised else "sides.py")
            command = [sys.executable, str(script), json.dumps(job)]
            if subprocess.run(command, stdout=log, stderr=log, check=False).returncode:
                sys.exit(f"It failed: see {log.name}")
    return json.loads(result.read_text())


def engine_of(ours: dict) -> dict:
    """The settings of our vLLM, which TRL's is given too."""
    return {"cache_bytes": ours.get("cache_bytes"), "engine_is_eager": ours.get("engine_is_eager", True)}


def run_workload(name: str, work: Workload, arguments: argparse.Namespace) -> dict[str, list[dict]]:
    sides = ["ours", work.peer, *(["trl-shipped"] if name in arguments.shipped and not work.is_supervised else [])]
    rounds: dict[str, list[dict]] = {side: [] for side in sides}
    for number in range(min(work.rounds, arguments.rounds)):
        rounds["ours"].append(ours := measure("ours", name, number, work, arguments))
        for side in sides[1 : 2 if number else None]:
            # The search is noisy, so workloads of one shape share its result.
            first = arguments.output / f"{'short' if name in ('kl', 'lora') else name}.{side}.0.json"
            best = json.loads(first.read_text()).get("micro_batch") if first.exists() else None
            rounds[side].append(measure(side, name, number, work, arguments, micro_batch=best, **engine_of(ours)))
    return rounds


def table_rows(name: str, work: Workload, rounds: dict[str, list[dict]]) -> list[list[str]]:
    def timed(side: str, key: str) -> list[float]:
        if name == "addition":  # the whole race, from the first step
            return [sum(step[key] for step in run["steps"]) for run in rounds[side]]
        return [step[key] for run in rounds[side] for step in run["steps"][WARM_UP_STEPS:] if key in step]

    def median(side: str, key: str) -> str:
        return f"{statistics.median(timed(side, key)):.1f}" if timed(side, key) else ""

    rows, ours = [], statistics.median(timed("ours", "step"))
    for side, runs in rounds.items():
        whole = timed(side, "step")
        note = f", by {runs[0]['micro_batch']}" if runs[0].get("micro_batch") else ""
        note += ", did not reach 0.5" * any(run.get("missed") for run in runs)
        ratio = f"{statistics.median(whole) / ours:.2f}x" + f" (target {work.target}x)" * (
            side == "trl-best" and bool(work.target)
        )
        rows.append(
            [
                name,
                side + note,
                f"{statistics.median(whole):.1f} ({min(whole):.1f} to {max(whole):.1f}, n={len(whole)})",
                *(median(side, key) for key in ("switch", "generate", "train")),
                median(side, "floor") if side == "ours" else "",
                f"{statistics.median(timed(side, 'tokens')):.0f}",
                f"{max(run['peak_gb'] for run in runs):.1f}",
                ratio * (side != "ours"),
            ]
        )
    return rows


def workload_names(text: str) -> list[str]:
    names = text.lower().replace(",", " ").split()
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise argparse.ArgumentTypeError(f"'{unknown[0]}' is not one of {', '.join(WORKLOADS)}")
    return names


def count_of(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def shape_of(text: str) -> dict[str, int]:
    if text.count(",") != 2:
        raise argparse.ArgumentTypeError(f"'{text}' is not questions,samples,tokens, as in 4,8,64")
    shape = dict(zip(("questions", "samples", "tokens"), map(count_of, text.split(",")), strict=True))
    if shape["samples"] < 2:
        raise argparse.ArgumentTypeError("GRPO needs at least 2 samples a question")
    return shape


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--prompts", metavar="FILE")
    add("--prompt-key", help="its column of prompts, if that has an unusual name")
    add("--answer-key", help="its column of answers, likewise")
    add("--model", default=MODEL, help="default: %(default)s")
    add("--workloads", type=workload_names, default=",".join(WORKLOADS), help="default: %(default)s")
    add("--shape", type=shape_of, default={}, help="questions,samples,tokens: in place of each workload's own")
    add(
        "--shipped",
        type=workload_names,
        default="short",
        help="where TRL also runs with its defaults: short, or '' for none",
    )
    add("--steps", type=count_of, default=3, help="timed ones in a round; default: %(default)s")
    add("--rounds", type=count_of, default=3, help="of short and addition; the others have one; default: %(default)s")
    add("--output", type=Path, default=Path("runs/bench"), help="default: %(default)s")
    arguments = parser.parse_args()
    if not arguments.workloads:
        parser.error("--workloads names none")
    if arguments.shape and "addition" in arguments.workloads:
        parser.error("addition has its recipe's shape. With --shape, choose the others, as in --workloads short")
    arguments.rows = read_rows(arguments)
    return arguments


def claim_output(arguments: argparse.Namespace) -> None:
    """Kept measurements are reused, so they must be of the same thing."""
    asked = {
        "prompts": hashlib.sha256(repr(arguments.rows).encode()).hexdigest(),
        **{name: getattr(arguments, name) for name in ("model", "shape", "steps")},
        "processor": processor(),
        "threads": [os.environ.get("OMP_NUM_THREADS"), len(os.sched_getaffinity(0))],
    }
    record = arguments.output / "asked.json"
    if record.exists() and any(arguments.output.glob("*.*.*.json")):
        before = json.loads(record.read_text())
        if changed := [name for name in asked if name not in before or before[name] != asked[name]]:
            sys.exit(
                f"{arguments.output} holds measurements that differ in {', '.join(changed)}. Choose another --output."
            )
    arguments.output.mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps(asked))


def main() -> None:
    arguments = parse_arguments()
    claim_output(arguments)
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
    for name in arguments.workloads:
        work = replace(WORKLOADS[name], **arguments.shape)
        rounds = run_workload(name, work, arguments)
        if name == "short" and rounds["ours"][0]["dtype"] == "torch.bfloat16":
            work = replace(work, target=3)
        if arguments.shape or arguments.model != MODEL:  # the targets are for the standard workloads
            work = replace(work, target=None)
        rows += table_rows(name, work, rounds)
    ours, shape = rounds["ours"][0], "".join(f", {count} {name}" for name, count in arguments.shape.items())
    print(f"{arguments.model} on {arguments.prompts or 'made-up problems'}{shape}")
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
