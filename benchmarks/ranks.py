"""What rank 0 sends, receives and holds in a step beyond what the other ranks do, as the batch grows with the ranks.

    torchrun --standalone --nproc-per-node 4 benchmarks/ranks.py grpo
    torchrun --standalone --nproc-per-node 4 benchmarks/ranks.py sft

The bytes are the kernel's counts for the process's TCP sockets, so this needs Linux, and ranks on CPUs. The memory is
the peak of Python's own heap, which holds the samples. Each figure is the median over the steps after the first.
"""

import json
import os
import socket
import statistics
import struct
import sys
import tempfile
import tracemalloc
from pathlib import Path

import psutil
import torch.distributed

import rlhf
from rlhf.models.toy import save_toy_model, toy_reward

STEPS, PROMPTS_OF_A_RANK, SAMPLES = 4, 8, 8
TEXT = "The river ran high that spring, and higher still. " * 2


def socket_bytes() -> tuple[int, int]:
    sent = received = 0
    for connection in psutil.Process().net_connections("tcp"):
        with socket.socket(fileno=os.dup(connection.fd)) as own:
            info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
        acknowledged, arrived = struct.unpack_from("QQ", info, 120)
        sent, received = sent + acknowledged, received + arrived
    return sent, received


class Meter:
    """A callback that notes each step's bytes sent, bytes received and peak of memory."""

    def __init__(self) -> None:
        self.steps: list[tuple[int, ...]] = []
        self.before = (0, 0)

    def on_step(self, trainer: rlhf.Trainer, metrics: dict[str, float]) -> None:
        peak, now = tracemalloc.get_traced_memory()[1], socket_bytes()
        self.steps.append((now[0] - self.before[0], now[1] - self.before[1], peak))
        self.before = now
        tracemalloc.stop()
        if trainer.step < STEPS:
            tracemalloc.start()


def main(method: str) -> None:
    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.distributed.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as own:
        shared = [own]
        torch.distributed.broadcast_object_list(shared)
        folder, prompts = Path(shared[0]), PROMPTS_OF_A_RANK * count
        if rank == 0:
            save_toy_model(folder / "model", width=32, layers=1)
            rows = ({"prompt": f"{number}. {TEXT}", "completion": TEXT} for number in range(4096))
            (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        torch.distributed.barrier()
        words = f"""algo.name={method} model.path={folder}/model data.train={folder}/rows.jsonl output={folder}/run
            train.steps={STEPS} wandb.mode=disabled model.lora.rank=1 train.zero_stage=0 """
        words += {
            "grpo": f"rollout.engine=hf rollout.prompts={prompts} rollout.samples={SAMPLES} rollout.max_tokens=32",
            "sft": f"train.batch_size={prompts * SAMPLES}",
        }[method]
        meter, reward = Meter(), toy_reward if method == "grpo" else None
        with rlhf.Trainer(rlhf.load_config(None, words.split()), reward=reward, callbacks=[meter]) as trainer:
            trainer.fit()
        by_rank: list = [None] * count
        torch.distributed.all_gather_object(by_rank, list(map(statistics.median, zip(*meter.steps[1:], strict=True))))
    if rank == 0:
        for name, (first, *others) in zip(("sends", "receives", "holds"), zip(*by_rank, strict=True), strict=True):
            figures = f"{first / 1e3:.0f} kB, and the others {statistics.mean(others) / 1e3:.0f} kB"
            print(f"{count} ranks, {method}: rank 0 {name} {figures}")


if __name__ == "__main__":
    main(sys.argv[1])
