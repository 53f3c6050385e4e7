"""Whether compiling repays its start-up. It goes by counts and never by the clock, so a command always rounds alike."""

from rlhf.plan.estimate import Machine
from rlhf.plan.shapes import Workload

# Compiling the pass saves trips over a layer's activations, so the gain follows their number. The CPU's figures are
# measured, on two cores. The GPU's are estimates: about 16 bytes of memory traffic saved for each, at 2 TB/s.
_SECONDS_SAVED_AN_ACTIVATION = {"cpu": 0.9e-9, "cuda": 8e-12}
_ACTIVATIONS_A_LOGIT = 3  # the uncompiled head goes over each several times, in float32
_SECONDS_TO_COMPILE_THE_PASS = {"cpu": 60, "cuda": 60}  # with an empty cache

# On a CPU, vLLM's compile time and its gain both grow with the layers. They were level after about 3,300 decoding
# steps, and the rest is a margin for responses that end early.
_DECODING_STEPS_TO_REPAY_VLLM = 5000
_LEAST_LAYERS_TO_REPAY_VLLM = 12  # below which the fixed part of the start-up counts for more


def should_compile_pass(work: Workload, machine: Machine) -> bool:
    train, rollout = work.config.train, work.config.rollout
    if train.compile != "auto":
        return train.compile
    # Responses are taken at three quarters of their limit.
    group_tokens = work.prompt_tokens + 0.75 * rollout.samples * rollout.max_tokens
    tokens = train.steps * train.epochs * rollout.prompts * group_tokens / machine.ranks
    activations = work.policy.layers * work.policy.kept + _ACTIVATIONS_A_LOGIT * work.policy.vocabulary
    saved = tokens * activations * _SECONDS_SAVED_AN_ACTIVATION[machine.kind]
    return saved > _SECONDS_TO_COMPILE_THE_PASS[machine.kind]


def should_compile_cpu_engine(work: Workload, machine: Machine) -> bool:
    """On a GPU vLLM always compiles. On a CPU it never does with an adapter."""
    if machine.kind != "cpu" or not work.uses_vllm or work.policy.is_adapter:
        return False
    if work.policy.layers < _LEAST_LAYERS_TO_REPAY_VLLM:
        return False
    return work.config.train.steps * work.config.rollout.max_tokens >= _DECODING_STEPS_TO_REPAY_VLLM
