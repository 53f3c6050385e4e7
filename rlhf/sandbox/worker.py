"""A worker process: it holds a service that runs the user's code, and answers the supervisor's calls."""

import asyncio
import faulthandler
import inspect
import math
import os
import pickle
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol

from rlhf.errors import UserError, first_line
from rlhf.sandbox.background import BackgroundLoop
from rlhf.sandbox.calls import Failure, Interrupted, on_entering_user_code
from rlhf.sandbox.loading import where
from rlhf.utils.redact import known_secrets, remember

HEARTBEAT_SECONDS = 0.25
_ORPHAN_MARGIN_SECONDS = 30


class Service(Protocol):
    """An object that calls the user's code, and whose other methods are called through a `Supervisor`.

    An `async` method runs beside other calls, and keeps its own time limit. A plain method runs in the main thread,
    where it may set signal handlers, and its process is killed if it passes the timeout.
    """

    description: Any  # what the trainer needs to know of the code, which may be loaded only in a worker

    def close(self) -> None: ...


# The messages of a worker. None is a heartbeat.


class Started(NamedTuple):
    outcome: object  # the service's description, or the exception


class Secrets(NamedTuple):
    """The secrets that a worker knows. The user's code may have added some to its environment, as from a .env file."""

    values: frozenset[str]


class Entered(NamedTuple):
    """A call is about to run the user's code."""

    call: int


class Overdue(NamedTuple):
    """A plain method has passed the timeout."""


class Returned(NamedTuple):
    call: int
    outcome: object  # the result, or the exception


def serve(connection: Connection) -> None:
    """Runs a worker's process."""
    try:
        secrets, timeout, pickled_factory = connection.recv()
        remember(secrets)
        service = pickle.loads(pickled_factory)()
        connection.send(Secrets(known_secrets()))
        connection.send(Started(service.description))
    except UserError as error:
        connection.send(Started(error))
    except Exception as error:
        connection.send(Started(Failure(f"raised {where(error)}")))
    else:
        _Server(connection, service, timeout).run()


class _Server:
    def __init__(self, connection: Connection, service: Service, timeout: float) -> None:
        self._connection, self._service, self._timeout = connection, service, timeout
        self._lock, self._loop = threading.Lock(), BackgroundLoop()
        self._plain_calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._deadline = math.inf  # of the plain call that is running
        self._secrets_sent = known_secrets()

    def run(self) -> None:
        for task in (self._read_calls, self._send_heartbeats):
            threading.Thread(target=task, daemon=True).start()
        while call := self._plain_calls.get():
            call()

    def _read_calls(self) -> None:
        try:
            while message := self._connection.recv():  # None asks the process to end
                number, name, pickled_arguments = message
                method = getattr(self._service, name)
                if inspect.iscoroutinefunction(method):
                    self._loop.submit(self._answer_async(number, method, pickled_arguments))
                else:
                    self._plain_calls.put(partial(self._answer_plain, number, method, pickled_arguments))
            self._plain_calls.put(None)
        except (EOFError, OSError):  # the trainer was killed
            os.killpg(0, signal.SIGKILL)  # this worker's process group, with whatever the user's code started

    async def _answer_async(self, number: int, method: Callable[..., Any], pickled_arguments: bytes) -> None:
        on_entering_user_code.set(partial(self._send, Entered(number)))
        with self._returning_errors(number):
            self._return(number, await method(*pickle.loads(pickled_arguments)))

    def _answer_plain(self, number: int, method: Callable[..., Any], pickled_arguments: bytes) -> None:
        self._send(Entered(number))
        self._deadline = time.monotonic() + self._timeout
        with self._returning_errors(number):
            try:
                result = method(*pickle.loads(pickled_arguments))
            finally:
                self._deadline = math.inf
            self._return(number, result)

    @contextmanager
    def _returning_errors(self, number: int) -> Iterator[None]:
        try:
            yield
        except (Failure, Interrupted, UserError) as error:
            self._return(number, error)
        except asyncio.CancelledError:  # its episode was closed
            self._return(number, Interrupted())
        except Exception as error:
            self._return(number, Failure(f"raised {where(error)}"))

    def _return(self, number: int, outcome: object) -> None:
        sys.stdout.flush()
        if (secrets := known_secrets()) != self._secrets_sent:
            self._secrets_sent = secrets
            self._send(Secrets(secrets))
        try:
            self._send(Returned(number, outcome))
        except Exception as error:
            self._send(Returned(number, Failure(f"returned what cannot leave its process: {first_line(error)}.")))

    def _send_heartbeats(self) -> None:
        orphan_seconds = min(self._timeout, 1e6) + _ORPHAN_MARGIN_SECONDS
        with open(os.devnull, "w") as nowhere:
            while True:
                # This timer needs no Python to fire. It ends a frozen worker whose trainer was killed, and so cannot.
                faulthandler.dump_traceback_later(orphan_seconds, file=nowhere, exit=True)
                self._send(Overdue() if time.monotonic() > self._deadline else None)
                time.sleep(HEARTBEAT_SECONDS)

    def _send(self, message: object) -> None:
        pickled = pickle.dumps(message)
        with self._lock, suppress(OSError):  # `_read_calls` ends the process if the trainer has gone
            self._connection.send_bytes(pickled)
