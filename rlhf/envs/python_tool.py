"""The tool that runs the policy's Python in the sandbox."""

import threading

from rlhf.sandbox import bubblewrap
from rlhf.sandbox.supervisor import cores_per_rank

SECONDS = 10
_SHOWN_CHARS = 2000
_free_cores = threading.Semaphore(cores_per_rank())


def python(code: str) -> str:
    """Runs a Python program, and returns what it prints. Nothing is kept from one call to the next.

    Args:
        code: The program.
    """
    bubblewrap.require_sandbox("The python tool")
    with _free_cores:
        finished = bubblewrap.run_script(code, SECONDS)
    output = finished.output if len(finished.output) <= _SHOWN_CHARS else f"{finished.output[:_SHOWN_CHARS]}..."
    if finished.status is None:
        return f"{output}Error: the program was stopped after {SECONDS} s."
    if finished.status:
        last_line = "".join(finished.errors.strip().splitlines()[-1:])[:_SHOWN_CHARS]
        return f"{output}Error: {last_line or f'the program ended with status {finished.status}.'}"
    return output or "The program printed nothing."
