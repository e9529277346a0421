"""Call JAX from a forked process.

A fork copies JAX's state but not its threads, so a computation in the child can wait for ever. The child therefore
starts a fresh Python, once, and has it make the calls. That process ends when the child does.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"


class _Deputy:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[tuple[Connection, subprocess.Popen]] = []

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        import cloudpickle

        request = cloudpickle.dumps((function, arguments))
        with self._lock:  # an interrupted exchange does not put its connection back, so no stale answer is ever read
            connection, process = self._idle.pop() if self._idle else self._start()
            connection.send_bytes(request)
            failed, result = pickle.loads(connection.recv_bytes())
            self._idle.append((connection, process))
        if failed:
            raise result
        return result

    @staticmethod
    def _start() -> tuple[Any, subprocess.Popen]:
        ours, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path]
            return ours, subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])


_deputy: _Deputy | None = None


def _note_fork() -> None:
    global _deputy
    _deputy = _Deputy()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def call_with_jax(function: Callable[..., Any], *arguments: Any) -> Any:
    """``function(*arguments)``, in a process where JAX works."""
    return function(*arguments) if _deputy is None else _deputy.call(function, *arguments)


def serve(descriptor: int) -> None:
    import cloudpickle

    connection = Connection(descriptor)
    while True:
        try:
            request = connection.recv_bytes()
        except (EOFError, OSError, KeyboardInterrupt):
            return
        try:
            function, arguments = pickle.loads(request)
            answer = False, function(*arguments)
        except Exception as error:
            answer = True, error
        connection.send_bytes(cloudpickle.dumps(answer))
