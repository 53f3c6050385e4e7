"""Whether compiling repays its start-up time.

The choice follows from counts and never from the clock, so that the same command always rounds alike.
"""

from rlhf.planner.estimate import Machine
from rlhf.planner.shapes import Workload

# Compiling the pass saves trips over a layer's activations, so the gain follows their number. The CPU's figures are
# measured, on two cores. The GPU's are estimates: about 16 bytes of memory traffic saved for each, at 2 TB/s.
_SECONDS_SAVED_PER_ACTIVATION = {"cpu": 0.9e-9, "cuda": 8e-12}
_ACTIVATIONS_PER_LOGIT = 3  # the uncompiled head goes over each logit several times, in float32
_SECONDS_TO_COMPILE_THE_PASS = {"cpu": 60, "cuda": 60}  # with an empty cache

# On a CPU, vLLM's compile time and its gain both grow with the layers. They break even at about 3,300 decoding
# steps, and the rest is a margin for responses that end early.
_DECODING_STEPS_TO_REPAY_VLLM = 5000
_MIN_LAYERS_TO_REPAY_VLLM = 12  # with fewer, the fixed part of the start-up outweighs the gain


def should_compile_pass(work: Workload, machine: Machine) -> bool:
    """Whether to run the training pass under torch.compile."""
    train, rollout = work.config.train, work.config.rollout
    if train.compile != "auto":
        return train.compile
    # Responses are taken at three quarters of their limit.
    group_tokens = work.mean_example_tokens or work.prompt_tokens + 0.75 * rollout.samples * rollout.max_tokens
    tokens = train.steps * train.epochs * rollout.prompts * group_tokens / machine.ranks
    activations = work.policy.layers * work.policy.layer_activations + _ACTIVATIONS_PER_LOGIT * work.policy.vocabulary
    saved = tokens * activations * _SECONDS_SAVED_PER_ACTIVATION[machine.kind]
    return saved > _SECONDS_TO_COMPILE_THE_PASS[machine.kind]


def should_compile_cpu_engine(work: Workload, machine: Machine) -> bool:
    """Whether vLLM should compile on a CPU, where it never does with an adapter. On a GPU it always compiles."""
    if machine.kind != "cpu" or not work.uses_vllm or work.policy.is_adapter:
        return False
    if work.policy.layers < _MIN_LAYERS_TO_REPAY_VLLM:
        return False
    return work.config.train.steps * work.config.rollout.max_tokens >= _DECODING_STEPS_TO_REPAY_VLLM
