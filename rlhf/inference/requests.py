"""Making requests, and running a list of them to their end."""

from collections.abc import Callable, Hashable, Sequence

from rlhf.config.schema import SamplingConfig
from rlhf.distributed.threads import one_thread_on_gpu
from rlhf.errors import UserError
from rlhf.inference.interface import Engine
from rlhf.types import Request, Sampling, Trajectory


def sampling_of(config: SamplingConfig, eos_ids: tuple[int, ...]) -> Sampling:
    values = config.model_dump(include=set(SamplingConfig.model_fields))
    values["top_k"] = max(config.top_k, 0)  # vLLM's users write -1 for no limit
    return Sampling(**values, eos_ids=eos_ids)


def check_length(engine: Engine, request: Request) -> None:
    prompt_tokens, new_tokens = len(request.prompt_ids), request.sampling.max_tokens
    if engine.max_length and prompt_tokens + new_tokens > engine.max_length:
        raise UserError(
            f"A prompt of length {prompt_tokens} with max_tokens={new_tokens} is over the length of "
            f"{engine.max_length} that the model, or the vLLM option max_model_len, allows. "
            "Shorten the prompt, or lower max_tokens."
        )


def run_requests(
    engine: Engine, requests: Sequence[Request], between_tokens: Callable[[], None] = lambda: None
) -> list[Trajectory]:
    """The trajectories, in the order of the requests. `between_tokens` may raise, to abandon them."""
    done: dict[Hashable, Trajectory] = {}
    try:
        for index, request in enumerate(requests):
            engine.submit(index, request)
        with one_thread_on_gpu():
            while len(done) < len(requests):
                between_tokens()
                done.update(engine.advance())
    finally:
        engine.abort()
    return [done[index] for index in range(len(requests))]
