"""Converting the rewards that a checkpoint or a batch job of format 2 recorded to the current `Rewards.identity`."""

import ast
from collections.abc import Sequence
from contextlib import suppress

from rlhf.config.schema import Config
from rlhf.config.secrets import comparable
from rlhf.rewards.combined import Rewards


def upgraded_rewards(saved: Sequence[str], rewards: Rewards, config: Config) -> dict[str, object]:
    """The identity of `rewards` if format 2 would have recorded them as `saved`, and otherwise what `saved` says."""
    expected = rewards.identity_in_format_2()
    pairs = [(text, {}) if text in expected["reward"] else _name_and_kwargs(text) for text in saved]
    recorded = {"reward": [name for name, _ in pairs], "reward.kwargs": [kwargs for _, kwargs in pairs]}
    is_same = comparable(recorded, config) == comparable(expected, config)
    return comparable(rewards.identity() if is_same else recorded, config)


def _name_and_kwargs(text: str) -> tuple[str, dict[str, object]]:
    """Format 2 wrote a reward as `WEIGHT x NAME {KWARGS}`."""
    name, _, rest = text.partition(" {")
    with suppress(ValueError, SyntaxError):
        return name, ast.literal_eval("{" + rest)
    return name, {}
