"""Trying a reward server, or an `async` reward function, again after a failure that may pass."""

from collections.abc import Awaitable, Callable

from rlhf.rewards.calls import Outcome

_FIRST_BACKOFF_SECONDS = 0.5  # doubled before each further retry
_MAX_BACKOFF_SECONDS = 8


async def with_retries(attempt: Callable[[int], Awaitable[Outcome]], retries: int) -> Outcome:
    """Returns the first outcome that is not a transient failure, or the last. `attempt` is given the try's number."""
    import tenacity

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_result(lambda outcome: outcome.is_transient),
        stop=tenacity.stop_after_attempt(1 + retries),
        wait=tenacity.wait_exponential(_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS),
        retry_error_callback=lambda state: state.outcome and state.outcome.result(),
    )
    tries = 0

    async def numbered() -> Outcome:
        nonlocal tries
        tries += 1
        return await attempt(tries)

    return await retrying(numbered)
