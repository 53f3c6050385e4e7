"""The jobs of `make gpu PARTS=features`: a few steps of each feature on tiny models, side by side on one card.

To cover a new feature, add a line to JOBS.
"""

import json
import math
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from learning import read_lines

ROOT = Path(__file__).resolve().parent.parent
STEPS = 3
HOST_BYTES_FOR_A_RANK = 4e9
TRAINS = f"model.path={{inputs}}/qwen3 output=run train.steps={STEPS} train.lr=1e-3 wandb.mode=disabled"
# vLLM takes about two minutes to compile, so only the jobs marked COMPILED let it.
ON_VLLM = "rollout.engine=vllm rollout.vllm.kv_cache_memory_bytes=268435456 rollout.vllm.enforce_eager=true"
SAMPLES = (
    f"{TRAINS} {ON_VLLM} data.train={{inputs}}/prompts.jsonl rollout.prompts=4 rollout.samples=4 rollout.max_tokens=12"
)
RL = f"{SAMPLES} reward.fn=rlhf.models.toy:toy_reward"
COMPILED = "rollout.vllm.enforce_eager=false"
# Where the planner finds room, as it does for tiny models, vLLM stays awake. This makes it sleep.
SLEEPS = "rollout.offload=true"
# On a GPU a run shares the trainer's weights by default. Saying so makes a rehearsal do it too.
SHARES, COPIES = "rollout.share_weights=true", "rollout.share_weights=false"
LORA = "model.lora.rank=8 train.lr=1e-2"
BATCH = "model.path={inputs}/gpt2 data.input={inputs}/prompts.jsonl rollout.max_tokens=6 rollout.temperature=0"
# NCCL refuses two ranks on one device of one host. Told that they are two hosts, it connects them over loopback.
AS_TWO_HOSTS = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}
ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
# A run goes on after each of these messages, but slowly.
FALLBACKS = (
    "runs uncompiled",
    "padded pass",
    "logits at once",
    "Engine: hf, since",
    "a copy of the weights",
    "out of memory",
)


class JobFailed(Exception):
    """A job did not do what it should. The message says how."""


def trained(folder: Path, steps: int = STEPS) -> str:
    """Checks that every step had a gradient. The run itself stops if the engine and the trainer disagree."""
    rows = read_lines(folder / "run/metrics.jsonl")
    if [row["step"] for row in rows] != list(range(1, steps + 1)):
        raise JobFailed(f"It logged {len(rows)} steps, and not {steps}.")
    if not all(0 < row["policy/grad_norm"] < math.inf for row in rows):
        raise JobFailed("A step had no gradient, or one that is not finite.")
    gaps = [row["sync/logprob_gap"] for row in rows if "sync/logprob_gap" in row]
    return f"{steps} steps" + (f", log-probabilities within {max(gaps):.0e} of the engine's" if gaps else "")


def resumed(folder: Path) -> str:
    if "Resuming from" not in (folder / "output.log").read_text(errors="replace"):
        raise JobFailed("The second command started again, and did not resume.")
    return trained(folder, STEPS + 1)


def reward_rose(folder: Path) -> str:
    printed = (folder / "output.log").read_text(errors="replace")
    first, last = map(float, re.findall(r"(?m)^reward (\S+) (\S+)$", printed)[-1])
    if last <= first:
        raise JobFailed(f"Its reward went from {first} to {last}.")
    return f"the reward rose from {first} to {last}"


def last_line(folder: Path) -> str:
    """For a script that makes its own checks, and ends by saying what it found."""
    return (folder / "output.log").read_text(errors="replace").splitlines()[-1]


def generated_alike(folder: Path) -> str:
    expected, actual = (read_lines(folder / name) for name in ("hf.jsonl", "out.jsonl"))
    if not expected or expected != actual:
        raise JobFailed(f"Its greedy responses differ from the hf engine's: {json.dumps([actual, expected])}")
    return f"the hf engine's greedy responses, for {len(expected)} prompts"


def scored_and_evaluated(folder: Path) -> str:
    scores = [score for row in read_lines(folder / "scores.jsonl") for score in row["scores"]]
    (result,) = read_lines(folder / "evaluation/results.jsonl")
    if not scores or not all(map(math.isfinite, [*scores, result["loss"]])):
        raise JobFailed("A score or the loss is missing, or is not finite.")
    return f"{len(scores)} scores, and a loss of {result['loss']:.2f}"


@dataclass(frozen=True)
class Job:
    """Commands of `rlhf`, or scripts, that run in turn in the job's folder, and the check of what they leave."""

    commands: Sequence[str]
    ranks: int = 1
    on_a_gpu: str = ""  # keys for the last command that a rehearsal on a CPU leaves out
    needs_v2_runner: bool = False  # a rehearsal then runs its kernels in Triton's interpreter
    check: Callable[[Path], str] = trained


def generates(settings: str, on_a_gpu: str = "") -> Job:
    common = f"generate {BATCH} model.dtype=float32"
    commands = [f"{common} rollout.engine=hf output=hf.jsonl", f"{common} {settings} output=out.jsonl"]
    return Job(commands, on_a_gpu=on_a_gpu, check=generated_alike)


JOBS = {  # the slowest first
    "grpo": Job(
        [f"grpo {RL} {SHARES} {SLEEPS} train.zero_stage=2 train.compile=true algo.kl_coef=0.01"], on_a_gpu=COMPILED
    ),
    "ppo-lora": Job([f"ppo {RL} {LORA} {SHARES} {SLEEPS} train.compile=true"], on_a_gpu=COMPILED),
    "qlora": Job([f"grpo {RL} {LORA} {SHARES} {SLEEPS} model.quantize=nf4 train.compile=true"], on_a_gpu=COMPILED),
    "experts-replay": Job(
        [
            f"grpo {RL} model.path={{inputs}}/qwen3_moe train.compile=true algo.replay_experts=true "
            "algo.replay_mask=true rollout.top_p=0.9"
        ],
        needs_v2_runner=True,
    ),
    "zero-3-tensor-parallel": Job(
        [f"ppo {RL} {SLEEPS} train.zero_stage=3 train.compile=true rollout.tensor_parallel=2"], ranks=2
    ),
    "sequence-parallel": Job(
        [f"ppo {RL} train.sequence_parallel=2 train.zero_stage=2"], ranks=2, on_a_gpu="train.compile=true"
    ),
    "expert-parallel": Job([f"grpo {RL} model.path={{inputs}}/qwen3_moe train.expert_parallel=2"], ranks=2),
    "hybrid": Job([f"grpo {RL} model.path={{inputs}}/qwen3_5 model.dtype=bfloat16"], on_a_gpu="train.compile=true"),
    "kernel-injection": generates("rollout.engine=deepspeed", "rollout.deepspeed.replace_with_kernel_inject=true"),
    "from-scratch": Job(["{root}/examples/grpo_from_scratch.py {inputs}/qwen3 --lr=1e-3"], check=reward_rose),
    "serve": Job(["{root}/benchmarks/serve.py check model.path={inputs}/qwen3"], check=last_line),
    "sinks": Job([f"grpo {RL} model.path={{inputs}}/gpt_oss"]),
    "resume": Job([f"ppo {RL}", f"ppo {RL} train.steps={STEPS + 1}"], check=resumed),
    "reward-model": Job(
        [
            f"reward-model {TRAINS} data.train={{inputs}}/pairs.jsonl train.batch_size=4",
            "score data.input={inputs}/responses.jsonl reward.model=run/final output=scores.jsonl",
            f"evaluate model.path={{inputs}}/qwen3 data.input={{inputs}}/completions.jsonl task.kind=loss {ON_VLLM} "
            "data.answer_key=completion wandb.mode=disabled output=evaluation",
        ],
        check=lambda folder: f"{trained(folder)}; {scored_and_evaluated(folder)}",
    ),
    "zero-2": Job([f"grpo {RL} train.zero_stage=2 train.offload_optimizer=true"], ranks=2),
    "dedicated-ranks": Job([f"grpo {RL} rollout.dedicated_ranks=1 rollout.max_staleness=1"], ranks=2),
    "images": Job([f"grpo {RL} model.path={{inputs}}/idefics3 data.train={{inputs}}/pictures.jsonl"]),
    "fp8-weights": Job([f"grpo {RL}"], on_a_gpu="rollout.vllm.quantization=fp8"),
    "fp8-cache": Job([f"grpo {RL}"], on_a_gpu="rollout.vllm.kv_cache_dtype=fp8"),
    "generate": generates(ON_VLLM),
    "ppo": Job([f"ppo {RL} critic.path={{inputs}}/qwen3 algo.kl_coef=0.01"]),
    "grpo-lora": Job([f"grpo {RL} {LORA} {COPIES} {SLEEPS} algo.kl_coef=0.01"]),
    "offloaded-activations": Job([f"grpo {RL} {COPIES} {SLEEPS} train.offload_activations=true"]),
    "asynchronous": Job([f"grpo {RL} rollout.max_staleness=2"]),
    "agent": Job([f"grpo {SAMPLES} rollout.max_tokens=64 env.agent={{root}}/benchmarks/feature_inputs.py:agent"]),
    "8-bit-adamw": Job([f"grpo {RL} train.optimizer=adamw_8bit algo.loss=score_centering"]),
    "distill": Job([f"distill {SAMPLES} teacher.path={{inputs}}/llama"]),
    "sft": Job([f"sft {TRAINS} data.train={{inputs}}/completions.jsonl train.batch_size=4 train.optimizer=muon"]),
    "dpo": Job([f"dpo {TRAINS} data.train={{inputs}}/pairs.jsonl train.batch_size=4"]),
}


@dataclass
class JobRun:
    """One job, from waiting through running to its result."""

    name: str
    folder: Path
    environment: dict[str, str]
    has_gpu: bool
    has_passed: bool = False
    finding: str = "It was not started in time."
    seconds: float = 0.0
    processes: list[subprocess.Popen] = field(default_factory=list)

    @property
    def job(self) -> Job:
        return JOBS[self.name]

    @property
    def log(self) -> Path:
        return self.folder / "output.log"

    def progress(self, inputs: Path) -> Iterator[None]:
        """Runs the job, and yields whenever it has to wait."""
        start, self.finding = time.monotonic(), "It was stopped at the time limit."
        self.folder.mkdir()
        *first, last = self.job.commands
        try:
            for command in (*first, f"{last} {self.job.on_a_gpu}" if self.has_gpu else last):
                self._start([word.format(inputs=inputs, root=ROOT) for word in command.split()])
                while not self._has_ended():
                    yield
            self.finding, self.has_passed = self._judged(), True
        except (JobFailed, OSError, LookupError, ValueError) as fault:
            self.finding = str(fault) if isinstance(fault, JobFailed) else f"Its results could not be read: {fault!r}"
        finally:
            self.seconds = time.monotonic() - start
            for process in self.processes:
                end_with_children(process)

    def _start(self, words: list[str]) -> None:
        """Each rank has a torchrun of its own, as on separate hosts, so that all take the first card."""
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        program = ["-m", "rlhf"]
        if words[0].endswith(".py"):
            program = []
        elif self.job.needs_v2_runner:
            program = [ROOT / "tests/v2_runner.py", ROOT / f"launch/{words.pop(0)}.py"]
        self.processes = []
        for rank in range(self.job.ranks):
            place = (f"--nnodes={self.job.ranks}", f"--node-rank={rank}", f"--master-port={port}")
            launcher = ("-m", "torch.distributed.run", *place, "--master-addr=127.0.0.1", "--local-addr=127.0.0.1")
            environment = self.environment | ON_LOOPBACK | AS_TWO_HOSTS | {"NCCL_HOSTID": f"host{rank}"}
            with self.log.open("a") as log:
                command = [sys.executable, *launcher, *map(str, program), *words]
                self.processes.append(
                    subprocess.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log)
                )

    def _has_ended(self) -> bool:
        statuses = [process.poll() for process in self.processes]
        if any(statuses):
            raise JobFailed("It exited with an error.")
        return None not in statuses

    def _judged(self) -> str:
        for line in self.log.read_text(errors="replace").splitlines():
            if any(words in line for words in FALLBACKS):
                raise JobFailed(f"It fell back: {line}")
        left_out = f"; rehearsed without {self.job.on_a_gpu}" if self.job.on_a_gpu and not self.has_gpu else ""
        return self.job.check(self.folder) + left_out


def run_side_by_side(runs: Sequence[JobRun], inputs: Path, deadline: float) -> None:
    """Runs as many ranks at once as there are cores and host memory for, until all have ended or the deadline comes."""
    room = max(min(len(os.sched_getaffinity(0)), psutil.virtual_memory().available // HOST_BYTES_FOR_A_RANK), 2)
    waiting, running = list(runs), []
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and waiting[0].job.ranks + sum(run.job.ranks for run, _ in running) <= room:
                run = waiting.pop(0)
                running.append((run, run.progress(inputs)))
            for run, progress in list(running):
                if next(progress, "ended") == "ended":
                    running.remove((run, progress))
                    print(f"  {run.name}: {'ok' if run.has_passed else 'FAILED'}", file=sys.stderr, flush=True)
            time.sleep(0.2)
    finally:
        for _, progress in running:
            progress.close()


def table(runs: Sequence[JobRun]) -> list[str]:
    width = max(len(run.name) for run in runs)
    return [
        f"{run.name:{width}}  {'ok' if run.has_passed else 'FAILED':6}  {run.seconds:3.0f} s  {run.finding[:400]}"
        for run in runs
    ]


def end_with_children(process: subprocess.Popen) -> None:
    if process.poll() is None:
        for each in (*psutil.Process(process.pid).children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()
