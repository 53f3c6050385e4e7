"""Each algorithm is a set of defaults for the `algo` keys. The defaults in the schema are PPO's."""

_GRPO: dict[str, object] = {"advantage": "group", "kl_in": "loss", "kl_estimator": "k3"}
_NO_DUAL_CLIP: dict[str, object] = {"dual_clip": None}
PRESETS: dict[str, dict[str, object]] = {
    "ppo": {},
    "grpo": _GRPO,
    "dr_grpo": _GRPO | _NO_DUAL_CLIP | {"advantage": "centered", "aggregation": "constant"},
    "dapo": _GRPO | _NO_DUAL_CLIP | {"clip_high": 0.28, "refills": 3, "overlong_share": 0.2},
    "rloo": _NO_DUAL_CLIP | {"advantage": "leave_one_out", "loss": "sequence_clip", "aggregation": "sequence"},
    "reinforce_pp": _NO_DUAL_CLIP | {"advantage": "returns"},
    "gspo": _GRPO | _NO_DUAL_CLIP | {"loss": "gspo", "aggregation": "sequence", "clip": 3e-4, "clip_high": 4e-4},
    "cispo": _GRPO | _NO_DUAL_CLIP | {"loss": "cispo", "clip_high": 4.0},
    "distill": {"advantage": "none", "distill_coef": 1.0},
    "sft": {},
    "reward_model": {},
    "dpo": {"loss": "sigmoid"},
}
ON_EXAMPLES = ("sft", "reward_model", "dpo")  # the methods that train on a data set, and sample nothing
_LEARNING_RATES = {"sft": 2e-5, "reward_model": 1e-5, "distill": 1e-5}
PER_TOKEN_ADVANTAGES = ("gae", "returns")  # the others compare the samples of a group
WITHOUT_GROUPS = (*PER_TOKEN_ADVANTAGES, "none")
DPO_LOSSES = ("sigmoid", "ipo", "simpo", "orpo", "kto")


def names_user_code(value: str) -> bool:
    """Whether algo.loss or algo.advantage is the user's own function, as file.py:name or package.module:name."""
    return "." in value or ":" in value


def default_lr(method: str, has_adapter: bool) -> float:
    """An adapter needs about ten times the rate."""
    full = _LEARNING_RATES.get(method, 1e-6)
    return float(f"{10 * full:g}") if has_adapter else full
