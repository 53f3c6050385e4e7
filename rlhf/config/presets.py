"""Each algorithm is these defaults for the `algo` keys. The schema's own are PPO's."""

from typing import Any

_GROUPS = {"advantage": "group", "kl_in": "loss", "kl_estimator": "k3"}
_PLAIN_CLIP = {"dual_clip": None}
PRESETS: dict[str, dict[str, Any]] = {
    "ppo": {},
    "grpo": _GROUPS,
    "dr_grpo": _GROUPS | _PLAIN_CLIP | {"advantage": "centered", "aggregation": "constant"},
    "dapo": _GROUPS | _PLAIN_CLIP | {"clip_high": 0.28, "refills": 3, "overlong_share": 0.2},
    "rloo": _PLAIN_CLIP | {"advantage": "leave_one_out", "loss": "sequence_clip", "aggregation": "sequence"},
    "reinforce_pp": _PLAIN_CLIP | {"advantage": "returns"},
    "gspo": _GROUPS | _PLAIN_CLIP | {"loss": "gspo", "aggregation": "sequence", "clip": 3e-4, "clip_high": 4e-4},
    "cispo": _GROUPS | _PLAIN_CLIP | {"loss": "cispo", "clip_high": 4.0},
}
PER_TOKEN_ADVANTAGES = ("gae", "returns")  # the others compare the samples of a group
