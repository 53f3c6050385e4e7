"""DeepSpeed's config, with the user's merged in, and starting DeepSpeed."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from omegaconf import OmegaConf
from torch import nn

from rlhf.config.schema import TrainConfig
from rlhf.distributed import groups
from rlhf.distributed.deepspeed_compat import keys_of_section, started_deepspeed
from rlhf.errors import UserError, first_line, nearest, nearest_path, one_line
from rlhf.types import MemoryPlan
from rlhf.utils.transformers_compat import loading_shards_by_layer

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

MAX_BUCKET_ELEMENTS = 50_000_000  # DeepSpeed's default buckets take 2 GB whatever the model
SUB_GROUP_ELEMENTS = 100_000_000  # ZeRO-3 makes a float32 gradient of this size for each part of an update
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_SET_ELSEWHERE = {
    "optimizer.params": "the optimizer is set by train.optimizer, train.lr, train.betas and train.weight_decay",
    "scheduler.params": "the schedule is set by train.schedule and train.warmup",
    "gradient_clipping": "clipping is set by train.max_grad_norm",
    "fp16.enabled": "training is in bfloat16 or float32, set by model.dtype",
    "managed_gradient_accumulation": "gradients add up over the micro-batches of a minibatch",
    **dict.fromkeys(_BATCH_KEYS, "batches are set by rollout.prompts, train.minibatches and train.micro_batch_tokens"),
}
# Each changes what is computed, or where the weights live, behind the back of the sync and the checkpoints.
_UNSUPPORTED_SIZES = (
    "tensor_parallel.autotp_size",
    "tensor_parallel.tp.tp_size",
    "sequence_parallel_size",
    "expert_parallel.autoep_size",
    "zero_optimization.mics_shard_size",
)
_UNSUPPORTED_PARTS = (
    "expert_parallel.enabled",
    "amp.enabled",
    "torch_autocast.enabled",
    "hybrid_engine.enabled",
    "elasticity.enabled",
    "autotuning.enabled",
    "progressive_layer_drop.enabled",
    "curriculum_learning.enabled",
    "data_efficiency.enabled",
    "eigenvalue.enabled",
    "compression_training",
    "compile.deepcompile",
    "zero_optimization.zenflow",
    "zero_optimization.super_offload",
    "zero_optimization.zero_quantized_weights",
    "zero_optimization.zero_quantized_nontrainable_weights",
    "bf16.bf16_master_weights_and_grads",
    "bf16.bf16_optimizer_states",
)
_LIKENESS = 0.8  # from which an unknown key counts as a misspelling of a known one
# Once checked, these of the user's keys are not passed on to DeepSpeed.
_LEFT_OUT = ("optimizer", "scheduler", "fp16", "tensor_parallel", "zero_force_ds_cpu_optimizer")


def user_config(train: TrainConfig, dtype: torch.dtype) -> dict[str, Any]:
    """`train.deepspeed`, checked, and without the "auto" values of configs written for transformers' Trainer."""
    given = _without_auto(_read(train.deepspeed) if isinstance(train.deepspeed, str) else train.deepspeed)
    _refuse_conflicts(given, train, dtype)
    for name in (*_LEFT_OUT, "pipeline"):  # DeepSpeed never sees the former, and takes any key in the latter
        if isinstance(section := given.get(name), dict):
            known = keys_of_section(name)
            if unknown := [key for key in section if key not in known]:
                _refuse_key(f"{name}.{unknown[0]}", known)
    return {key: value for key, value in given.items() if key not in _LEFT_OUT}


def _refuse_conflicts(given: dict[str, object], train: TrainConfig, dtype: torch.dtype) -> None:
    def value_of(key: str) -> object:
        return OmegaConf.select(OmegaConf.create(given), key, throw_on_resolution_failure=False)

    def refuse(key: str, why: str) -> NoReturn:
        raise UserError(f"train.deepspeed sets {key} to {value_of(key)}, but {why}.")

    for key in ("zero_optimization", "bf16", "fp16", "optimizer", "scheduler", "tensor_parallel"):
        if not isinstance(given.get(key, {}), dict):
            refuse(key, "that key takes a mapping")
    unsupported = [key for key in _UNSUPPORTED_SIZES if value_of(key) not in (None, -1, 0, 1)]
    unsupported += [key for key in _UNSUPPORTED_PARTS if value_of(key)]
    if unsupported:
        refuse(unsupported[0], "only ZeRO is set here. For more, use train.sequence_parallel or train.expert_parallel")
    for key, why in _SET_ELSEWHERE.items():
        if value_of(key):
            refuse(key, f'{why}. Remove the key, or set it to "auto"')
    if str(value_of("optimizer.type") or "adamw").lower() not in ("adam", "adamw"):
        refuse("optimizer.type", "the optimizer is set by train.optimizer. Remove the key")
    if value_of("bf16.enabled") not in (None, dtype == torch.bfloat16):
        refuse("bf16.enabled", f"model.dtype gives {dtype}. Remove the key, or change model.dtype")
    stage = value_of("zero_optimization.stage")
    if stage not in (None, 0, 1, 2, 3):
        refuse("zero_optimization.stage", "ZeRO's stages are 0, 1, 2 and 3")
    if stage is not None and train.zero_stage not in ("auto", stage):
        refuse("zero_optimization.stage", f"train.zero_stage is {train.zero_stage}. Set only one of the two")
    for key in ("zero_optimization.offload_optimizer", "zero_optimization.offload_param"):
        if value_of(f"{key}.device") == "nvme" or value_of(f"{key}.ratio") not in (None, 1):
            refuse(key, 'checkpoints need all offloaded state in host memory. Use the device "cpu", with no ratio')


def _read(path: str) -> dict[str, object]:
    if not Path(path).is_file():
        raise UserError(f"train.deepspeed: '{path}' does not exist.{nearest_path(path)}")
    try:
        return {**json.loads(Path(path).read_bytes())}
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"train.deepspeed: '{path}' is not a JSON object: {first_line(error)}") from None


def _without_auto(config: dict[str, object]) -> dict[str, object]:
    kept: dict[str, object] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            kept[key] = _without_auto(value)
        elif value != "auto":
            kept[key] = value
    return kept


def deepspeed_config(memory: MemoryPlan, dtype: torch.dtype, trained: int, user_keys: dict[str, Any]) -> dict[str, Any]:
    """The config for a model with `trained` trainable parameters. A model with none uses DeepSpeed only for ZeRO-3."""
    stage = memory.zero_stage
    bucket = min(2 << trained.bit_length(), MAX_BUCKET_ELEMENTS)
    zero: dict[str, object] = {"stage": stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    config = {
        "train_micro_batch_size_per_gpu": 1,  # required, and unused
        "managed_gradient_accumulation": False,  # backward passes add up until we call `step`
        "gradient_clipping": 0.0,  # `Learner.optim_step` sets it for each update
        "zero_allow_untested_optimizer": True,  # DeepSpeed lists only a few of torch's
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": zero,
        "timers": {"throughput": {"synchronized": False}},  # it would wait for the device at each end of a step
        "zero_force_ds_cpu_optimizer": False,  # torch's own optimizer runs on the host too, and needs no compiler
    }
    if stage == 3:
        zero |= {"sub_group_size": SUB_GROUP_ELEMENTS, "stage3_max_live_parameters": 4 * MAX_BUCKET_ELEMENTS}
    if memory.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": groups.device().type == "cuda"}
    if dtype == torch.bfloat16 and stage in (2, 3):
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    merged: Any = OmegaConf.to_container(OmegaConf.merge(config, user_keys))
    if stage < 2:  # these stages reduce the gradient in `step`, when no backward pass is left to overlap with
        merged["zero_optimization"].pop("overlap_comm", None)
    if not trained:
        merged["zero_optimization"].pop("offload_optimizer", None)
    return merged


@contextmanager
def _deepspeed(config: dict[str, Any]) -> Iterator[ModuleType]:
    """Yields the `deepspeed` module, once it has accepted `config`."""
    if config["zero_optimization"]["stage"] == 3:  # ZeRO-3 reads LOCAL_RANK as it runs, and not only as it starts
        os.environ.setdefault("LOCAL_RANK", str(groups.device().index or 0))
    with started_deepspeed() as deepspeed:
        try:
            deepspeed.DeepSpeedConfig(config)
        except Exception as error:  # a value of the wrong type fails wherever it is first used
            raise UserError(f"train.deepspeed: {one_line(error)}") from None
        yield deepspeed


def check_config(config: dict[str, Any]) -> None:
    """Checks the config by DeepSpeed's rules before any model loads, and refuses a key that DeepSpeed would ignore."""
    watched = _Watched(config)
    with _deepspeed(watched) as deepspeed:
        # The engine reads some top-level keys only later, and other tools keep keys of their own there.
        known = {name for name in vars(deepspeed.runtime.constants).values() if isinstance(name, str)} | watched.asked
    for key in config:
        if key not in known and nearest(key, known, _LIKENESS):
            _refuse_key(key, known)
    _refuse_unread_keys(watched)


class _Watched(dict[str, Any]):
    """A config that notes which keys are asked for. DeepSpeed has no list of its keys, and ignores most wrong ones."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__({key: _Watched(value) if isinstance(value, dict) else value for key, value in config.items()})
        self.asked: set[str] = set()

    def __contains__(self, key: object) -> bool:
        self.asked.add(str(key))
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return super().get(key, default)

    def __iter__(self) -> Iterator[str]:  # with this, `**` goes through __getitem__
        return super().__iter__()


def _refuse_unread_keys(config: _Watched, prefix: str = "") -> None:
    """A section in which nothing was asked for has gone whole to a pydantic model, which refuses wrong keys itself."""
    for name, section in config.items():
        if not isinstance(section, _Watched) or not section.asked:
            continue
        asked = set(section.asked)
        is_off = dict(section.items()).get("enabled") is False  # DeepSpeed may then read no further
        for key in section:
            if key not in asked and (not is_off or nearest(key, asked, _LIKENESS)):
                _refuse_key(f"{prefix}{name}.{key}", asked)
        _refuse_unread_keys(section, f"{prefix}{name}.")


def _refuse_key(key: str, known: Iterable[str]) -> NoReturn:
    hint = nearest(key.rpartition(".")[2], known)
    raise UserError(f"train.deepspeed has the key '{key}', which DeepSpeed does not know.{hint}")


def start_deepspeed(
    policy_model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    config: dict[str, Any],
    has_user_keys: bool = False,
) -> "DeepSpeedEngine":
    with _deepspeed(config) as deepspeed:
        try:
            return deepspeed.initialize(model=policy_model, optimizer=optimizer, config=config)[0]
        except Exception as error:
            if not has_user_keys or isinstance(error, torch.OutOfMemoryError):
                raise
            raise UserError(f"train.deepspeed: DeepSpeed did not start with this config: {one_line(error)}") from error


def destroy_deepspeed(engine: "DeepSpeedEngine") -> None:
    """DeepSpeed's hooks and globals would keep the weights and the optimizer for the life of the process."""
    if torch.distributed.is_initialized():
        engine.destroy()


@contextmanager
def loading_sharded(config: dict[str, Any]) -> Iterator[None]:
    """Makes `from_pretrained` build each module as shards under ZeRO-3, and fill it from the mapped files."""
    if config["zero_optimization"]["stage"] < 3:
        yield
        return
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    with _deepspeed(config), loading_shards_by_layer():
        held = HfDeepSpeedConfig(config)  # transformers keeps only a weak reference
        try:
            yield
        finally:
            unset_hf_deepspeed_config()
            del held
