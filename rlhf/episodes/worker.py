"""The worker process in which environments and agents run, and what it tells the trainer."""

import asyncio
import os
import pickle
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from rlhf.episodes.frozen import HEARTBEAT_SECONDS
from rlhf.episodes.session import Failure, Sessions
from rlhf.errors import UserError, first_line
from rlhf.redact import known_secrets, remember
from rlhf.user_calls import Interrupted, on_entering_user_code
from rlhf.user_code import where

_ORPHANS_MARGIN_SECONDS = 30


class Started(NamedTuple):
    outcome: str | UserError  # the identity of the user's code


class Secrets(NamedTuple):
    """The secrets that a worker knows. The user's code may have added some to its environment, as from a .env file."""

    values: frozenset[str]


class Entered(NamedTuple):
    """A call is about to run the user's code."""

    call: int
    thread: int


class Returned(NamedTuple):
    call: int
    outcome: object  # the result, or the exception


def serve(connection: Connection) -> None:
    try:
        remember(connection.recv())
        sessions = Sessions(pickle.loads(connection.recv_bytes()))
        connection.send(Secrets(known_secrets()))
        connection.send(Started(sessions.code.identity()))
    except UserError as error:
        connection.send(Started(error))
    except Exception as error:
        message = f"A worker process could not load the environment or agent: {where(error)} Try env.isolate=false."
        connection.send(Started(UserError(message)))
    else:
        try:
            _Server(connection, sessions).run()
        except (EOFError, OSError):  # the trainer was killed
            os.killpg(0, signal.SIGKILL)  # this worker's process group, with whatever the user's code started


class _Server:
    def __init__(self, connection: Connection, sessions: Sessions) -> None:
        self._connection, self._sessions = connection, sessions
        self._lock, self._loop = threading.Lock(), asyncio.new_event_loop()
        self._secrets_sent = known_secrets()

    def run(self) -> None:
        for task in (self._loop.run_forever, self._send_heartbeats, self._put_off_the_alarm):
            threading.Thread(target=task, daemon=True).start()
        while call := self._connection.recv():  # None asks it to end
            asyncio.run_coroutine_threadsafe(self._answer(*call), self._loop)

    async def _answer(self, call: int, episode: int, method: str, arguments: tuple[object, ...]) -> None:
        on_entering_user_code.set(lambda: self._send(Entered(call, threading.get_native_id())))
        try:
            outcome = await self._sessions.call(episode, method, *arguments)
        except (Failure, Interrupted, UserError) as error:
            outcome = error
        except asyncio.CancelledError:  # its episode was closed
            outcome = Interrupted()
        except Exception as error:
            outcome = Failure(f"raised {where(error)}")
        sys.stdout.flush()
        if (secrets := known_secrets()) != self._secrets_sent:
            self._secrets_sent = secrets
            self._send(Secrets(secrets))
        try:
            self._send(Returned(call, outcome))
        except Exception as error:
            self._send(Returned(call, Failure(f"returned what cannot leave its process: {first_line(error)}.")))

    def _send_heartbeats(self) -> None:
        with suppress(OSError):
            while True:
                self._send(None)
                time.sleep(HEARTBEAT_SECONDS)

    def _put_off_the_alarm(self) -> None:
        """The alarm ends a frozen worker whose trainer was killed, and so cannot end it."""
        while True:
            signal.alarm(int(min(self._sessions.setup.timeout, 1e6)) + _ORPHANS_MARGIN_SECONDS)
            time.sleep(1)

    def _send(self, message: object) -> None:
        pickled = pickle.dumps(message)
        with self._lock:
            self._connection.send_bytes(pickled)
