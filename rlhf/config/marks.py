"""Marks on the schema's fields. A mark on a section holds for its keys, unless a key has one of its own."""

from dataclasses import dataclass


@dataclass(frozen=True)
class UsedBy:
    """The methods that use a key, where "rl" stands for PPO, GRPO and their variants. Any other method refuses it."""

    methods: tuple[str, ...]


ALL_METHODS = UsedBy(("rl", "distill", "sft", "reward_model", "dpo"))  # the default
LANGUAGE_MODELS = UsedBy(("rl", "distill", "sft", "dpo"))
SAMPLING = UsedBy(("rl", "distill"))
SUPERVISED = UsedBy(("sft", "reward_model", "dpo"))
RL = UsedBy(("rl",))
RL_AND_DPO = UsedBy(("rl", "dpo"))
DPO = UsedBy(("dpo",))


@dataclass(frozen=True)
class OnResume:
    """What a run compares of a key when it resumes."""

    compares: str


UNCHANGED = OnResume("its value")  # the default
MAY_CHANGE = OnResume("nothing")  # it sets the length, the logging or the hardware, or only batch jobs use it
BY_CONTENT = OnResume("what it leads to")  # such as a file's rows or a function's code, so that files may move
