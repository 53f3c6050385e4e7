"""A row's tests. They run in a sandbox of their own, and reach the program only by asking it over the wire.

So the program cannot read or change the tests, and every comparison is made here, between plain values.
"""

import builtins
import json
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from types import ModuleType
from typing import Any

from wire import Wire


class ProgramEnded(BaseException):
    """The program has exited, crashed or broken the line. No `except Exception` in a test takes it for an answer."""


class Program:
    """The other end of the wire."""

    def __init__(self, descriptor: int) -> None:
        self._wire = Wire(descriptor, _handle_or_pickle, self._remote)
        self._remotes: dict[int, Remote] = {}
        self.module = self._remote("handle", 0)
        self.has_ended, self.requests = False, 0

    def ask(self, operation: str, *operands: Any) -> Any:
        """Has the program do something, and returns its result or raises its error."""
        message = self._wire.message_of(operation, *operands)
        self.requests += 1
        try:
            self._wire.send(message)
            error_name, result, arguments = self._wire.receive()
            error = error_name and _error_like(error_name, result)
            for own, returned in zip(operands[1] if operation == "call" else (), arguments, strict=False):
                if type(own) is type(returned) and self._wire.message_of(own) != self._wire.message_of(returned):
                    _update_in_place(own, returned)
        except Exception:
            self.has_ended = True
            raise ProgramEnded("the program ended early") from None
        if error:
            raise error
        return result

    def _remote(self, kind: str, handle: int) -> "Remote":
        return self._remotes.setdefault(handle, Remote(self, handle))


class Remote:
    """An object of the program's. It can be called, read and gone through, and it equals nothing but itself."""

    def __init__(self, program: Program, handle: int) -> None:
        vars(self).update(_rlhf_program=program, _rlhf_handle=handle)

    def _rlhf_ask(self, operation: str, *operands: object) -> Any:
        return vars(self)["_rlhf_program"].ask(operation, self, *operands)

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        return self._rlhf_ask("call", arguments, keywords)

    def __instancecheck__(self, instance: object) -> bool:
        return vars(self)["_rlhf_program"].ask("isinstance", instance, self)


for _operation in ("getattr", "setattr", "getitem", "setitem", "iter", "next", "len", "bool", "str", "repr"):
    setattr(Remote, f"__{_operation}__", partialmethod(Remote._rlhf_ask, _operation))  # noqa: SLF001


class Names(dict):
    """The tests' built-ins. A name that neither they nor Python has is asked of the program."""

    def __init__(self, program: Program, of_program: list[str], modules: list[str]) -> None:
        super().__init__({name: value for name, value in vars(builtins).items() if name not in of_program})
        self._program, self._modules = program, modules

    def __missing__(self, name: str) -> object:
        if name in self._modules:  # as `math` in MBPP's tests, which leave importing it to the program
            return __import__(name)
        return self._program.ask("getattr", self._program.module, name)


def _handle_or_pickle(value: object) -> list:
    if isinstance(value, Remote):
        return ["handle", vars(value)["_rlhf_handle"]]
    import cloudpickle

    return ["pickle", cloudpickle.dumps(value).hex()]


def _error_like(name: str, text: object) -> Exception:
    kind = getattr(builtins, name)
    error = kind.__new__(kind, str(text))
    if not isinstance(error, Exception):
        raise TypeError(name)
    if isinstance(error, SyntaxError):  # which prints this, and not its arguments
        error.msg = str(text)
    vars(error)["is_from_program"] = True
    return error


def _update_in_place(own: Any, returned: Any) -> None:
    if isinstance(own, list) or type(own).__name__ == "ndarray":
        own[:] = returned
    elif isinstance(own, dict | set):
        own.clear()
        own.update(returned)
    elif isinstance(own, deque):
        own.clear()
        own.extend(returned)


def _steps(given: dict[str, Any], names: dict[str, Any]) -> Iterator[tuple[str, bool, Callable[[], object]]]:
    """Yields each statement, and then each test that was only defined: its text, whether it counts, and its run."""
    for code, is_test in given["statements"]:
        yield code, is_test, partial(exec, compile(code, "<tests>", "exec"), names)
    for name in given["uncalled"]:
        found = names.get(name)
        if not isinstance(found, type):
            yield name, True, partial(exec, f"{name}()", names)
            continue
        for method in filter(lambda method: method.startswith("test"), dir(found)):
            yield f"{name}.{method}", True, partial(_run_method, found, method)


def _run_method(of_class: type, method: str) -> None:
    import unittest

    if not issubclass(of_class, unittest.TestCase):
        getattr(of_class(), method)()
    elif not (result := unittest.TestSuite([of_class(method)]).run(unittest.TestResult())).wasSuccessful():
        raise AssertionError(*(report.splitlines()[-1] for _, report in result.errors + result.failures))


def verdict_on(program: Program, given: dict[str, Any]) -> dict[str, object]:
    try:
        program.ask("load")
    except (Exception, ProgramEnded) as error:
        return {"share": 0.0, "reason": f"{type(error).__name__}: {error}"}
    tests = sys.modules["__main__"] = ModuleType("__main__")
    solution = sys.modules["solution"] = ModuleType("solution")  # for tests that import the program
    vars(solution)["__getattr__"] = partial(getattr, program.module)
    vars(tests)["__builtins__"] = Names(program, given["of_program"], given["modules"])
    passed, reasons = 0, []
    for code, is_test, run in _steps(given, vars(tests)):
        try:
            run()
            passed += is_test and not program.has_ended
        except BaseException as error:
            if isinstance(error, SystemExit) and not error.code:  # as `unittest.main()` does when all pass
                continue
            if isinstance(error, ModuleNotFoundError) and "is_from_program" not in vars(error):
                return {"fault": f"its tests cannot run: {error}."}
            reasons.append(f"{code:.200} raised {type(error).__name__}: {error}".removesuffix(": "))
    if program.has_ended:
        return {"share": passed / (passed + max(len(reasons), 1)), "reason": "the program ended early"}
    if program.requests == 1:
        return {"fault": "its tests never use the program."}
    return {"share": passed / (passed + len(reasons)) if reasons else 1.0, "reason": "".join(reasons[:1])}


def main(given: str, descriptor: int) -> None:
    with open(os.dup(1), "w") as verdict:
        os.dup2(2, 1)  # what the tests print stays out of the verdict
        json.dump(verdict_on(Program(descriptor), json.loads(given)), verdict)
    os._exit(0)
