"""The first code in a sandbox: it sets the limits for good, and then plays the role that it was started for."""

import os
import resource
import site
import sys
from types import ModuleType


def confine(user: int, memory: int, processes: int, file_bytes: int) -> None:
    if user:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    limits = {
        resource.RLIMIT_AS: memory,
        resource.RLIMIT_NPROC: processes,
        resource.RLIMIT_FSIZE: file_bytes,
        resource.RLIMIT_NOFILE: 64,
        resource.RLIMIT_CORE: 0,
    }
    for kind, most in limits.items():
        resource.setrlimit(kind, (most, most))


def main(role: str, numbers: list[int]) -> None:
    confine(*numbers[:4])
    with open(numbers[4], encoding="utf-8") as file:
        given = file.read()
    site.setquit()  # Python started without `site`, which is slow, and programs expect `exit`
    sys.set_int_max_str_digits(0)
    del sys.argv[1:]
    if role == "script":
        script = sys.modules["__main__"] = ModuleType("__main__")
        exec(compile(given, "<program>", "exec"), vars(script))
    else:
        __import__(role).main(given, numbers[5])


if __name__ == "__main__":
    main(sys.argv[1], list(map(int, sys.argv[2:])))
