"""One measurement for speed.py, which gives the job as JSON. Both sides get the same allocator and threads."""

import json
import os
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from rlhf.utils.launcher import tune_process

tune_process()

import torch  # noqa: E402

from rlhf import Trainer, infer_guard, load_config  # noqa: E402
from rlhf.data.builtin import builtin_rows  # noqa: E402
from rlhf.distributed.groups import device  # noqa: E402
from rlhf.distributed.stop import TIME_LIMIT  # noqa: E402
from rlhf.inference.vllm_compat import import_vllm  # noqa: E402
from rlhf.inference.vllm_cpu_compat import without_needless_compiling  # noqa: E402
from rlhf.inference.vllm_options import CACHE_BLOCK_TOKENS  # noqa: E402
from rlhf.models.load import resolve_dtype  # noqa: E402
from rlhf.models.toy import toy_reward  # noqa: E402
from rlhf.rewards.graders import last_number  # noqa: E402
from rlhf.tracking.clock import peak_memory_gb  # noqa: E402
from rlhf.train.loop import TrainingLoop  # noqa: E402

RECIPE = load_config(Path(__file__).resolve().parent.parent / "configs/grpo_addition.yaml")
DTYPE = resolve_dtype("auto")


class Reward:
    """Also counts the tokens, and sees when the race is won."""

    __name__ = "reward"

    def __init__(self, is_race: bool) -> None:
        self.is_race, self.tokens, self.means = is_race, [], []

    def __call__(self, completions: list, completion_ids: list, answer: list | None = None, **_: object) -> list[float]:
        rewards = toy_reward(completion_ids)
        if self.is_race:
            rewards = [last_number(chat[0]["content"], gold) for chat, gold in zip(completions, answer, strict=True)]
        self.tokens.append(sum(map(len, completion_ids)))
        self.means.append(statistics.fmean(rewards))
        return rewards

    @property
    def has_won(self) -> bool:
        return self.is_race and len(self.means) >= 5 and statistics.fmean(self.means[-5:]) >= 0.5


def matrix_rate() -> float:
    """FLOP/s of a large product, by the faster of torch's two libraries for it."""
    size = 8192 if torch.cuda.is_available() else 2048
    left, right = torch.randn(2, size, size, dtype=DTYPE, device=device())
    products = [lambda: left @ right]
    if left.is_cpu and torch.float32 == DTYPE:
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], ""))
    seconds = []
    for product in products * 5:
        start = time.perf_counter()
        product()[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def training_flops(trainer: Trainer, trajectories: list) -> float:
    """The matrix work that a step's training needs, with each prompt run once. Attention is left out."""
    head = trainer.model.get_output_embeddings().weight.numel()
    layers = [
        p
        for name, p in trainer.model.named_parameters()
        if p.ndim == 2 and "embed" not in name and "lm_head" not in name
    ]
    actions = sum(trajectory.action_count for trajectory in trajectories)
    prompts = {tuple(trajectory.prompt_ids) for trajectory in trajectories}
    tokens = actions - len(trajectories) + sum(map(len, prompts))
    forward = 2 * (tokens * sum(p.numel() for p in layers) + actions * head)
    passes = (
        (2 if trainer.config.model.lora.rank else 3)
        + bool(trainer.config.algo.kl_coef)
        + (trainer.config.algo.name == "ppo")
    )
    return forward * passes


def ours(job: dict, output: str, reward: Reward) -> dict:
    settings = {
        "model": {"path": job["model"], "lora": {"rank": job["lora"]}},
        "data": {"train": job["prompts"], "shuffle": False, "max_prompt_tokens": 4096},
        "rollout": {"prompts": job["questions"], "samples": job["samples"], "max_tokens": job["tokens"]},
        "algo": {"name": job["algorithm"], "kl_coef": job["kl_coef"]},
        "train": {"lr": 1e-6},  # of the default length, so that `auto` chooses as in a real run
    }
    if job["race"]:
        settings = RECIPE.model_dump(exclude={"eval", "reward"}) | {"data": {"train": RECIPE.data.train}}
    words = [
        f"seed={job['seed']}",
        "rollout.engine=vllm",
        "wandb.mode=disabled",
        "reward.isolate=false",
        *(["train.compile=false"] if job["side"] == "plain" else []),
    ]
    output, started = job.get("folder", output), time.perf_counter()
    words.append(f"output={output}")
    trainer, flops = Trainer(load_config(settings, words), reward=reward), []
    prepare, reward.tokens, reward.means = trainer.run.algorithm.prepare, [], []  # without the trial at the start
    start_up, prompts = time.perf_counter() - started, []

    def watched(batch: object) -> list:
        minibatches = prepare(batch)
        trained = {each.sample.index: each.sample.trajectory for part in minibatches for each in part.experiences}
        flops.append(training_flops(trainer, list(trained.values())))
        prompts[:] = [group.prompt.ids for group in batch.groups]
        return minibatches

    def finish_and_perhaps_stop(finish: object = trainer.run.algorithm.finish_step) -> object:
        if reward.has_won or (len(flops) == job["steps"] and not job["race"]):
            trainer.run.stop.reason = TIME_LIMIT
        return finish()

    trainer.run.algorithm.prepare, trainer.run.algorithm.finish_step = watched, finish_and_perhaps_stop
    TrainingLoop._save = lambda *_: None  # TRL saves no checkpoint either
    if job["side"] == "plain":  # padded rows, each with its own prompt, and the model's own head
        trainer.run.models.policy.policy_model.use(packed=False)
    with DevicePeak() as device_peak:
        trainer.fit()
    peak, rate = peak_memory_gb(), matrix_rate()
    rows = map(json.loads, Path(output, "metrics.jsonl").read_text().splitlines())
    phases = ("step", "switch", "generate", "train")
    steps = [
        {key: row[f"time/{key}"] for key in phases} | {"floor": work / rate}
        for row, work in zip(rows, flops, strict=True)
    ]
    phases = json.loads(Path(output, "run.json").read_text())["memory"].values()
    return {
        "steps": steps,
        "flops": rate,
        "peak_gb": peak,
        "device_peak_gb": device_peak.gb or peak,
        "planned_gb": max(sum(parts.values()) for parts in phases),
        "cache_bytes": trainer.run.models.policy.settings.memory.cache_bytes,
        "start_up": start_up,
        "engine_is_eager": trainer.run.predictor.engine.llm.llm_engine.model_config.enforce_eager,
        "bare_tokens_a_second": bare_generate(trainer, prompts) if job.get("with_bare_generate") else None,
    }


class DevicePeak(threading.Thread):
    """The most of the GPU's memory that was in use, by anyone. torch's own figure counts vLLM's sleeping pages."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.gb, self._is_over = 0.0, threading.Event()

    def run(self) -> None:
        while torch.cuda.is_available() and not self._is_over.wait(0.05):
            free, total = torch.cuda.mem_get_info(device())
            self.gb = max(self.gb, (total - free) / 1e9)

    def __enter__(self) -> "DevicePeak":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()


def bare_generate(trainer: Trainer, prompts: list[list[int]]) -> float:
    """Tokens a second of `LLM.generate` on the same engine, with no seeds and no log-probabilities: its best of two."""
    rollout, rates = trainer.config.rollout, []
    parameters = import_vllm().SamplingParams(n=rollout.samples, max_tokens=rollout.max_tokens)
    requests = [{"prompt_token_ids": ids} for ids in prompts]
    engine = trainer.run.predictor.engine
    with infer_guard(trainer), without_needless_compiling(engine.llm):
        for _ in range(2):
            engine.reset_prefix_cache()
            start = time.perf_counter()
            outputs = engine.llm.generate(requests, parameters, lora_request=engine.adapter, use_tqdm=False)
            seconds = time.perf_counter() - start
            rates.append(sum(len(sample.token_ids) for output in outputs for sample in output.outputs) / seconds)
    return max(rates)


def lora_config(job: dict) -> object:
    import peft

    return peft.LoraConfig(r=job["lora"], lora_alpha=2 * job["lora"], target_modules="all-linear")


def best_micro_batch(job: dict, rows: list[dict]) -> int:
    """By timing transformers' forward and backward pass on rows of this length, in a process whose peak is its own."""
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    prompts = [tokenizer.apply_chat_template(row["prompt"], return_dict=False) for row in rows[: job["questions"]]]
    length = max(map(len, prompts)) + job["tokens"]
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=DTYPE).to(device())
    if job["lora"]:
        model = peft.get_peft_model(model, lora_config(job))
    if model.device.type == "cuda":  # vLLM's weights and cache will be there too
        room = 1 - (model.get_memory_footprint() + job["cache_bytes"]) / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(0.9 * room)
    most, seconds = 4096 if model.device.type == "cpu" else 65536, {}
    sizes = [
        n for n in (1, 2, 4, 8, 16, 32) if job["questions"] * job["samples"] % n == 0 and (n == 1 or n * length <= most)
    ]
    for size in (1, *sizes[-3:]) if model.device.type == "cpu" else (1, *sizes):
        ids, start = torch.zeros(size, length, dtype=torch.long, device=model.device), time.perf_counter()
        try:
            model(ids, logits_to_keep=job["tokens"], use_cache=False).logits.float().logsumexp(-1).sum().backward()
        except torch.OutOfMemoryError:
            break
        next(p for p in model.parameters() if p.requires_grad).grad.sum().item()
        seconds[size] = (time.perf_counter() - start) / size
    return min(seconds, key=seconds.get)


def trl_side(job: dict, output: str, reward: Reward) -> dict:
    is_best, rollout = job["side"] == "trl-best", RECIPE.rollout
    rows = [json.loads(line) for line in Path(job["prompts"]).read_text().splitlines()]
    if job["race"]:
        rows = builtin_rows(RECIPE.data.train[0])
    if is_best and not job["micro_batch"]:
        job["micro_batch"] = best_micro_batch(job, rows)
        os.execv(sys.executable, [sys.executable, __file__, json.dumps(job)])
    import_vllm()
    import datasets
    import transformers
    import trl
    from trl.generation import vllm_generation

    size = job["micro_batch"] if is_best else min(8, job["questions"] * job["samples"])
    options = {
        "max_steps": job["steps"],
        "learning_rate": 1e-6,
        "lr_scheduler_type": "constant",
        "shuffle_dataset": False,
    }
    if job["race"]:
        options = {
            "max_steps": RECIPE.train.steps,
            "learning_rate": RECIPE.train.lr,
            "lr_scheduler_type": RECIPE.train.schedule,
        }
        options |= {"temperature": rollout.temperature, "top_k": rollout.top_k}
    if is_best:
        options |= {
            "use_vllm": True,
            "gradient_checkpointing": False,
            "vllm_max_model_length": 2048,
            "pad_to_multiple_of": None,
        }
        options |= {"vllm_importance_sampling_mode": "token_truncate", "vllm_importance_sampling_clip_max": 2.0}
        if job["race"]:  # it would compare a top-k log-probability with one over the whole vocabulary
            options["vllm_importance_sampling_correction"] = False
        mend_vllm(vllm_generation, job["cache_bytes"], job["engine_is_eager"])
    # Its steps are fastest on bfloat16 weights with no master copy. To learn it needs one: the updates round away.
    is_mixed = job["race"] and torch.bfloat16 == DTYPE
    config = trl.GRPOConfig(
        output,
        seed=job["seed"],
        model_init_kwargs={"dtype": torch.float32 if is_mixed else DTYPE},
        bf16=is_mixed,
        use_cpu=device().type == "cpu",
        num_generations=job["samples"],
        max_completion_length=job["tokens"],
        per_device_train_batch_size=size,
        gradient_accumulation_steps=job["questions"] * job["samples"] // size,
        beta=job["kl_coef"],
        report_to=[],
        save_strategy="no",
        **options,
    )
    steps, spent = [], defaultdict(float)

    class Stopwatch(transformers.TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            self.last = time.perf_counter()

        def on_step_end(self, _: object, __: object, control: transformers.TrainerControl, **___: object) -> None:
            whole, self.last = time.perf_counter() - self.last, time.perf_counter()
            both, switch = spent.pop("both"), spent.pop("switch", 0.0)
            steps.append({"step": whole, "switch": switch, "generate": both - switch, "train": whole - both})
            control.should_training_stop |= reward.has_won

    def timed(name: str, function: Callable) -> Callable:
        def call(*args: object, **kwargs: object) -> object:
            start, result = time.perf_counter(), function(*args, **kwargs)
            spent[name] += time.perf_counter() - start
            return result

        return call

    lora = lora_config(job) if job["lora"] else None
    data = datasets.Dataset.from_list(rows)
    trainer = trl.GRPOTrainer(job["model"], reward, config, data, peft_config=lora, callbacks=[Stopwatch()])
    trainer._generate = timed("both", trainer._generate)
    if is_best:
        trainer.vllm_generation.sync_weights = timed("switch", trainer.vllm_generation.sync_weights)
    with torch.compiler.set_stance("force_eager" if device().type == "cpu" and job["engine_is_eager"] else "default"):
        try:
            trainer.train()
        except torch.OutOfMemoryError:
            if not is_best or size == 1:
                raise
            os.execv(sys.executable, [sys.executable, __file__, json.dumps(job | {"micro_batch": size // 2})])
    return {"steps": steps, "peak_gb": peak_memory_gb(), "micro_batch": job["micro_batch"] if is_best else None}


def mend_vllm(module: object, cache_bytes: int, is_eager: bool) -> None:
    """Gives TRL's engine our dtype, cache and compiling. On CPU its own sync fails, since vLLM repacks weights."""
    options = {"dtype": DTYPE, "kv_cache_memory_bytes": cache_bytes, "enforce_eager": is_eager}
    if device().type == "cpu":
        options["block_size"] = CACHE_BLOCK_TOKENS
    start = module.LLM
    module.LLM = lambda **theirs: start(**(theirs | options))

    def sync_weights(self: object) -> None:
        def weights() -> object:
            for name, tensor in self._iter_named_params():
                yield name, tensor.clone() if hasattr(self.model, "peft_config") else tensor  # unmerged after the last
            if self.model.config.tie_word_embeddings:
                yield "lm_head.weight", self.model.get_output_embeddings().weight.data

        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights()})
        self.llm.reset_prefix_cache()

    if device().type == "cpu":
        module.VLLMGeneration.sync_weights = sync_weights


def main(job: dict) -> None:
    reward = Reward(job["race"])
    with tempfile.TemporaryDirectory() as output:
        result = (trl_side if job["side"].startswith("trl") else ours)(job, output, reward)
    result["steps"] = [step | {"tokens": tokens} for step, tokens in zip(result["steps"], reward.tokens, strict=True)]
    result |= {"missed": job["race"] and not reward.has_won, "threads": torch.get_num_threads(), "dtype": str(DTYPE)}
    Path(job["result"]).write_text(json.dumps(result))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
