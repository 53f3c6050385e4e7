"""PPO and GRPO for language models, with DeepSpeed training and vLLM generation in the same processes.

The names in `__all__`, with `rlhf.dist.all_reduce` and `rlhf.dist.broadcast`, are public. All else is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlhf.environment import Environment, Step, ToolEnvironment
from rlhf.errors import SyncError, UserError

if TYPE_CHECKING:
    from rlhf.config.load import load_config
    from rlhf.hybrid.eval_model import InferEvalModel
    from rlhf.hybrid.guard import infer_guard
    from rlhf.hybrid.predictor import Predictor
    from rlhf.run.trainer import Trainer

__all__ = [
    "Environment",
    "InferEvalModel",
    "Predictor",
    "Step",
    "SyncError",
    "ToolEnvironment",
    "Trainer",
    "UserError",
    "infer_guard",
    "load_config",
]

# Imported on first use, so that `--help` and a mistyped key do not wait for torch.
_LAZY_MODULES = {
    "InferEvalModel": "rlhf.hybrid.eval_model",
    "Predictor": "rlhf.hybrid.predictor",
    "Trainer": "rlhf.run.trainer",
    "infer_guard": "rlhf.hybrid.guard",
    "load_config": "rlhf.config.load",
}


def __getattr__(name: str) -> Any:
    if name == "dist":
        return import_module("rlhf.dist")
    if name in _LAZY_MODULES:
        return getattr(import_module(_LAZY_MODULES[name]), name)
    raise AttributeError(f"module 'rlhf' has no attribute {name!r}")
