"""The `rlhf` command, which the scripts in launch/ also call."""

import argparse
import atexit
import io
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from rlhf.cli.process import job_process, join_ranks, leave_closed_pipe, print_traceback
from rlhf.config.keys import describe_keys
from rlhf.config.load import load_config
from rlhf.config.methods import refuse_other_keys
from rlhf.config.presets import ON_EXAMPLES
from rlhf.config.schema import ClusterConfig, Config, ServeConfig
from rlhf.config.translate import as_text, translate
from rlhf.errors import UserError, nearest
from rlhf.utils.console import log
from rlhf.utils.launcher import die_with_launcher, tune_process

USAGE = """usage: rlhf {ppo,grpo,generate,score,evaluate} [CONFIG.yaml ...] [key=value ...]
       rlhf {sft,reward-model,dpo,distill} [CONFIG.yaml ...] [key=value ...]
       rlhf export model.path=RUN_OR_CHECKPOINT output=FOLDER [export.hub=org/name]
       rlhf serve model.path=MODEL output=FOLDER [serve.port=8000] [serve.api_key=tml-...]
       rlhf translate ARGUMENTS ...
       rlhf plan [CONFIG.yaml ...] [key=value ...] [--gpus N] [--gpu-memory GB] [--host-memory GB]
       rlhf report RUN [RUN ...] [--output FILE.html] [--search TEXT]
       rlhf check
       rlhf --version
       torchrun [--nproc-per-node N] -m rlhf COMMAND ...

  ppo, grpo     Train a model by RL. Running the same command again resumes any run.
  sft           Fine-tune a model on texts, completions or chats.
  reward-model  Train a reward model on pairs of a chosen and a rejected reply.
  dpo           Train a model on such pairs directly, or on labelled replies.
  distill       Train a model towards teacher.path, on its own samples.
  generate      Add responses to each row of data.input.
  score         Add rewards to the responses in each row of data.input.
  evaluate      Measure a model, or each checkpoint of a run.
  export        Write one folder to serve, with any adapter merged, and a model card.
  serve         Serve the Tinker API, with a LoRA adapter for each client.
  translate     Print our config for the arguments of a verl or TRL script.
  plan          Show the memory that a run needs, and the settings that fit.
  report        Write report.html for a live or finished run, or compare runs.
  check         Test sleep, wake, offload, sync and resume on this hardware.

Later files override earlier ones, and key=value overrides them all. Training
needs model.path and data.train. RL also needs a reward: reward.fn, reward.judge,
reward.model or reward.url. With no arguments, ppo runs a demo."""
_SERVE_KEYS = (
    *("serve", "cluster", "output", "train.micro_batch_tokens", "train.gradient_checkpointing"),
    *(f"model.{key}" for key in ("path", "revision", "tokenizer", "trust_remote_code", "dtype")),
    *(f"rollout.{key}" for key in ("engine", "tensor_parallel", "share_weights", "max_logprob_gap", "vllm")),
)


def main(arguments: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if arguments is None else arguments)
    if not words or {"-h", "--help"} & set(words):
        _print(f"{USAGE}\n\nKeys, with their defaults:\n{describe_keys()}")
        return
    if words == ["--version"]:
        _print(f"rlhf-hybrid {metadata.version('rlhf-hybrid')}")
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal's encoding may lack a path's or an answer's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.excepthook = print_traceback
    die_with_launcher()
    tune_process()
    with job_process():
        command, rest = words[0], words[1:]
        if command not in _COMMANDS:
            raise UserError(
                f"Unknown command '{command}'.{nearest(command, _COMMANDS)} The commands are {', '.join(_COMMANDS)}."
            )
        _COMMANDS[command](command, rest)


def _print(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:
        leave_closed_pipe()


def _config(words: Sequence[str], defaults: dict[str, object], serves: bool = False) -> Config:
    files, overrides = [], []
    for word in words:
        if word.startswith("-") and "=" not in word:
            raise UserError(f"'{word}' has no value. Write it as {word.lstrip('-')}=VALUE.")
        if word.startswith("-") or ("=" in word and not os.path.isfile(word)):  # a file's name may hold "=" too
            overrides.append(word)
        else:
            files.append(word)
    config = load_config([defaults, *files], overrides)
    if config.serve != ServeConfig() and not serves:
        raise UserError("The serve keys are used only by `rlhf serve`. Remove them.")
    return config


def _train(command: str, words: list[str]) -> None:
    if command == "ppo" and not words:
        log("Demo: PPO teaches distilgpt2 to continue film reviews so that a sentiment classifier finds them positive.")
        log("Its answers are cut off on purpose, to keep it short, so expect a warning about that.")
        words = [str(Path(__file__).with_name("demo.yaml"))]
    method = command.replace("-", "_")
    config = _config(words, {"algo": {"name": method}})
    is_of_other_kind = config.algo.name != method and {method, config.algo.name} & {*ON_EXAMPLES, "distill"}
    if is_of_other_kind:  # ppo and grpo may run each other's presets
        raise UserError(
            f"The command is {command}, but the config's algo.name is {config.algo.name}. Change one of them."
        )
    if config.ray.workers:
        from rlhf.cli.ray_train import train_on_ray

        train_on_ray(config)
        return
    join_ranks(config.cluster)
    from rlhf.train.trainer import Trainer

    trainer = Trainer(config)
    # This keeps the trainer alive until the process exits, since collecting a sleeping vLLM would wake it first.
    atexit.register(lambda: trainer)
    trainer.fit()


def _batch_job(command: str, words: list[str]) -> None:
    config = _config(words, {})
    if not config.ray.workers:
        join_ranks(config.cluster)
    job = getattr(import_module(f"rlhf.jobs.{command}"), command)  # such as rlhf.jobs.score.score
    job(config)


def _export(_: str, words: list[str]) -> None:
    config = _config(words, {})
    refuse_other_keys(config, "export", ("model", "export", "output"))  # the card's settings are those of the run
    from rlhf.jobs.export import export

    export(config)


def _serve(_: str, words: list[str]) -> None:
    config = _config(words, {}, serves=True)
    refuse_other_keys(config, "serve", _SERVE_KEYS)
    if not find_spec("tinker"):
        raise UserError("serve needs the tinker package for its types. Install this package with its serve extra.")
    join_ranks(config.cluster)
    from rlhf.serve.run import serve

    serve(config)


def _translate(_: str, words: list[str]) -> None:
    _print(as_text(translate(words)).rstrip())


class _FlagParser(argparse.ArgumentParser):
    """Reports a bad flag in one line, like any other mistake, and not with argparse's usage text."""

    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def _positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:  # argparse shows this name, as in "invalid number value"
        value = kind(text)
        if not 0 < value < float("inf"):
            raise argparse.ArgumentTypeError(f"must be a finite number above 0, and is '{text}'")
        return value

    return number


def _plan(_: str, words: list[str]) -> None:
    parser = _FlagParser(allow_abbrev=False)
    parser.add_argument("--gpus", type=_positive(int))
    parser.add_argument("--gpu-memory", type=_positive(float))
    parser.add_argument("--host-memory", type=_positive(float))
    flags, rest = parser.parse_known_args(words)
    config = _config(rest, {})
    from rlhf.cli.plan import plan_for, show_plan

    workload, plan = plan_for(config, flags.gpus, flags.gpu_memory, flags.host_memory)
    show_plan(workload, plan)


def _report(_: str, words: list[str]) -> None:
    parser = _FlagParser(allow_abbrev=False)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--output", type=Path)
    parser.add_argument("--search")
    given = parser.parse_intermixed_args(words)
    default_folder = given.runs[0] if len(given.runs) == 1 else Path()
    path = given.output or default_folder / "report.html"
    if path.suffix != ".html":
        raise UserError(f"--output must end in .html, and is '{path}'.")
    from rlhf.tracking.report import write_report

    write_report(given.runs, path, given.search)
    log(f"Report: {path}")


def _check(_: str, words: list[str]) -> None:
    if words:
        raise UserError("check takes no arguments. To test several GPUs: torchrun --nproc-per-node N -m rlhf check")
    join_ranks(ClusterConfig())
    from rlhf.cli.check import run_checks

    run_checks()


# Each takes its own name and the words after it. Each imports torch late, so that a mistake is reported at once.
_COMMANDS: dict[str, Callable[[str, list[str]], None]] = {
    "ppo": _train,
    "grpo": _train,
    "sft": _train,
    "reward-model": _train,
    "dpo": _train,
    "distill": _train,
    "generate": _batch_job,
    "score": _batch_job,
    "evaluate": _batch_job,
    "export": _export,
    "serve": _serve,
    "translate": _translate,
    "plan": _plan,
    "report": _report,
    "check": _check,
}
