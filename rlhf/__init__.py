"""PPO and GRPO for language models, with DeepSpeed training and vLLM generation in the same processes.

The names in `__all__`, with `rlhf.dist.all_reduce` and `rlhf.dist.broadcast`, are public. All else is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlhf.envs.environment import Environment, Step, ToolEnvironment
from rlhf.envs.python_tool import python as python_tool
from rlhf.envs.tools import Action, Tool
from rlhf.errors import SyncError, UserError
from rlhf.types import Trajectory

if TYPE_CHECKING:
    from rlhf.config.load import load_config
    from rlhf.inference.eval_model import InferEvalModel
    from rlhf.inference.guard import infer_guard
    from rlhf.inference.predictor import Predictor
    from rlhf.jobs.evaluate import evaluate
    from rlhf.jobs.generate import generate
    from rlhf.jobs.score import score
    from rlhf.learner.learner import Learner
    from rlhf.learner.optimizers import OptimizerSettings
    from rlhf.train.trainer import Trainer

__all__ = [
    "Action",
    "Environment",
    "InferEvalModel",
    "Learner",
    "OptimizerSettings",
    "Predictor",
    "Step",
    "SyncError",
    "Tool",
    "ToolEnvironment",
    "Trainer",
    "Trajectory",
    "UserError",
    "evaluate",
    "generate",
    "infer_guard",
    "load_config",
    "python_tool",
    "score",
]

# Imported on first use, so that `--help` and a mistyped key do not wait for torch.
_LAZY_MODULES = {
    "InferEvalModel": "rlhf.inference.eval_model",
    "Learner": "rlhf.learner.learner",
    "OptimizerSettings": "rlhf.learner.optimizers",
    "Predictor": "rlhf.inference.predictor",
    "Trainer": "rlhf.train.trainer",
    "evaluate": "rlhf.jobs.evaluate",
    "generate": "rlhf.jobs.generate",
    "score": "rlhf.jobs.score",
    "infer_guard": "rlhf.inference.guard",
    "load_config": "rlhf.config.load",
}


def __getattr__(name: str) -> Any:
    if name == "dist":
        return import_module("rlhf.dist")
    if name in _LAZY_MODULES:
        return getattr(import_module(_LAZY_MODULES[name]), name)
    raise AttributeError(f"module 'rlhf' has no attribute {name!r}")
