"""One measurement of SFT, DPO or the reward model for speed.py, which gives the job as JSON.

TRL's packing regroups SFT's examples, so that its steps hold other tokens than ours. On both sides an SFT step's time
is therefore scaled to the mean number of tokens in a step.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from sides import DTYPE, matrix_rate  # first, since it sets the process up before torch loads

# isort: split
import datasets
import torch
import transformers

from rlhf import Trainer, load_config
from rlhf.distributed.groups import device
from rlhf.distributed.stop import TIME_LIMIT
from rlhf.tracking.clock import peak_memory_gb
from rlhf.train.loop import TrainingLoop

MAX_TOKENS = 4096
ON_CPU = device().type == "cpu"


def read_rows(job: dict) -> list[dict]:
    return [json.loads(line) for line in Path(job["prompts"]).read_text().splitlines()]


def lengths_of(job: dict) -> list[int]:
    """Of each example, or of both sides of each pair."""
    tokenizer, lengths = transformers.AutoTokenizer.from_pretrained(job["model"]), []
    for row in read_rows(job):
        chats = [row["prompt"] + row[key] for key in row if key != "prompt"]
        lengths.append(sum(len(tokenizer.apply_chat_template(chat, return_dict=False)) for chat in chats))
    return lengths


def ours(job: dict, output: str) -> dict:
    settings = {
        "output": output,
        "model": {"path": job["model"]},
        "data": {"train": job["prompts"], "shuffle": False, "max_tokens": MAX_TOKENS, "overlong": "error"},
        "algo": {"name": job["algorithm"]},
        "train": {"lr": 1e-6, "batch_size": job["questions"], "compile": False},
        "wandb": {"mode": "disabled"},
    }
    steps, lengths, size = [], lengths_of(job), job["questions"]

    class Stopwatch:
        def on_step(self, trainer: Trainer, metrics: dict) -> None:
            steps.append({"step": metrics["time/step"], "tokens": sum(lengths[len(steps) * size :][:size])})
            if len(steps) == job["steps"]:
                trainer.run.stop.reason = TIME_LIMIT

    trainer = Trainer(load_config(settings), callbacks=[Stopwatch()])
    TrainingLoop._save = lambda *_: None  # TRL saves no checkpoint either
    trainer.fit()
    return {"steps": steps, "peak_gb": peak_memory_gb(), "flops": matrix_rate()}


def trl_steps(job: dict, output: str, size: int, count: int) -> list[dict]:
    """`size` is the tokens in a pack for SFT, and else the pairs in a micro-batch."""
    import trl

    options = {"max_length": MAX_TOKENS, "per_device_train_batch_size": size}
    options["gradient_accumulation_steps"] = job["questions"] // size
    if job["algorithm"] == "sft":
        options = {"packing": True, "max_length": size, "per_device_train_batch_size": 1}
        options["gradient_accumulation_steps"] = max(round(sum(lengths_of(job)) / job["steps"] / size), 1)
    kind = {"sft": "SFT", "dpo": "DPO", "reward_model": "Reward"}[job["algorithm"]]
    config = getattr(trl, f"{kind}Config")(
        output,
        model_init_kwargs={"dtype": DTYPE},
        bf16=False,
        use_cpu=ON_CPU,
        gradient_checkpointing=False,
        train_sampling_strategy="sequential",
        learning_rate=1e-6,
        max_steps=count,
        report_to=[],
        save_strategy="no",
        **options,
    )
    steps, tokens = [], []

    class Stopwatch(transformers.TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, *_: object, **__: object) -> None:
            if not ON_CPU:
                torch.cuda.synchronize()
            steps.append({"step": time.perf_counter() - self.start, "tokens": sum(tokens)})
            tokens.clear()

    data = datasets.Dataset.from_list(read_rows(job))
    trainer = getattr(trl, f"{kind}Trainer")(job["model"], args=config, train_dataset=data, callbacks=[Stopwatch()])

    def counted(model: object, inputs: dict, *args: object, step: object = trainer.training_step) -> object:
        tokens.append(int(inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).sum()))
        return step(model, inputs, *args)

    trainer.training_step = counted
    trainer.train()
    return steps


def best_size(job: dict, output: str) -> int:
    """The one at which a trial step is fastest for its tokens."""
    if job["algorithm"] == "sft":
        longest = max(lengths_of(job))
        sizes = [size for size in ((512, 1024) if ON_CPU else (1024, 4096, 16384)) if size >= longest] or [longest]
    else:
        sizes = [size for size in ((1, 2) if ON_CPU else (1, 2, 4, 8, 16)) if job["questions"] % size == 0]
        job = job | {"questions": max(sizes)}
    seconds = {}
    for size in reversed(sizes):  # the first also warms up, and the last has the least padding
        (step,) = trl_steps(job, output, size, 1)
        seconds[size] = step["step"] / step["tokens"]
    print(f"Seconds a token, by size: {seconds}", flush=True)
    return min(seconds, key=seconds.get)


def trl_side(job: dict, output: str) -> dict:
    if not job["micro_batch"]:  # the measurement gets a new process, whose peak is its own
        os.execv(sys.executable, [sys.executable, __file__, json.dumps(job | {"micro_batch": best_size(job, output)})])
    steps = trl_steps(job, output, job["micro_batch"], job["steps"])
    return {"steps": steps, "peak_gb": peak_memory_gb(), "micro_batch": job["micro_batch"]}


def main(job: dict) -> None:
    with tempfile.TemporaryDirectory() as output:
        result = (ours if job["side"] == "ours" else trl_side)(job, output)
    if job["algorithm"] == "sft":
        mean = sum(lengths_of(job)) / job["steps"]
        result["steps"] = [{"step": each["step"] * mean / each["tokens"], "tokens": mean} for each in result["steps"]]
    result |= {"threads": torch.get_num_threads(), "dtype": str(DTYPE)}
    Path(job["result"]).write_text(json.dumps(result))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
