"""The `rlhf` command, which the scripts in launch/ also call."""

import ctypes
import os
import platform
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from rlhf.config.keys import describe_keys
from rlhf.config.load import load_config
from rlhf.console import say
from rlhf.errors import SyncError, UserError, nearest

COMMANDS = ("ppo", "grpo")
USAGE = """usage: rlhf {ppo,grpo} [CONFIG.yaml ...] [key=value ...]
       torchrun [--nproc-per-node N] launch/{ppo,grpo}.py [CONFIG.yaml ...] [key=value ...]

Later files override earlier ones, and key=value overrides them all. A run needs model.path,
data.train, and reward.fn or reward.model. With no arguments, ppo runs the demo."""


def main(arguments: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if arguments is None else arguments)
    if not words or {"-h", "--help"} & set(words):
        print(f"{USAGE}\n\nKeys, with their defaults:\n{describe_keys()}")
        return
    try:
        _train(words[0], words[1:])
    except (UserError, SyncError) as error:
        _report_once(f"\nrlhf: error: {error}\n")
        sys.exit(2 if isinstance(error, UserError) else 1)
    except KeyboardInterrupt:
        _report_once("\nrlhf: interrupted.")
        sys.exit(130)


def _train(command: str, words: list[str]) -> None:
    if command not in COMMANDS:
        raise UserError(f"Unknown command '{command}'.{nearest(command, COMMANDS)} There are {' and '.join(COMMANDS)}.")
    overrides = [word for word in words if word.startswith("-") or ("=" in word and not os.path.isfile(word))]
    files = [word for word in words if word not in overrides]
    if flag := next((word for word in overrides if "=" not in word), None):
        raise UserError(f"'{flag}' has no value. Write it as {flag.lstrip('-')}=VALUE.")
    if command == "ppo" and not words:
        say("Demo: PPO teaches distilgpt2 to continue film reviews so that a sentiment classifier finds them positive.")
        files = [str(Path(__file__).with_name("demo.yaml"))]
    config = load_config([{"algo": {"name": command}}, *files], overrides)
    _keep_freed_memory()
    import torch.distributed

    from rlhf.trainer.trainer import Trainer

    with Trainer(config) as trainer:
        trainer.fit()
    torch.distributed.destroy_process_group()


def _keep_freed_memory() -> None:
    """glibc unmaps each large tensor as it is freed, and on CPU the next one pays for it in page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def _report_once(message: str) -> None:
    """Under torchrun several ranks meet the same mistake. The first on each machine reports it."""
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        try:
            (Path(error_file).parent.parent / "rlhf-reported").touch(exist_ok=False)
        except FileExistsError:
            time.sleep(1)  # torchrun ends every rank as soon as one exits
            return
        except OSError:
            pass  # with nowhere to agree, twice is better than never
    print(message, file=sys.stderr, flush=True)
