"""Finds the daemon for sessions, or starts one for this user."""

from __future__ import annotations

import contextlib
import fcntl
import os
import subprocess
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

from convd import _native
from convd._connection import Connection
from convd._spawn import get_daemon_path
from convd._types import Error

DEFAULT_IDLE_TIMEOUT_SECONDS = "600"
START_TIMEOUT_SECONDS = 10
LOCK_TIMEOUT_SECONDS = 60
POLL_INTERVAL_SECONDS = 0.01
# The environment variables that select the daemon and the tenant.
VARIABLES = ("CONVD_URL", "CONVD_TOKEN", "XDG_RUNTIME_DIR", "HOME")

# Sessions share a connection, which closes with the last of them.
_connections: weakref.WeakValueDictionary[tuple[str | None, ...], Connection]
_connections = weakref.WeakValueDictionary()
# Record locks belong to the process, so its threads need a lock of their own.
_thread_lock = threading.RLock()


def _reset_thread_lock() -> None:
    global _thread_lock
    _thread_lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_thread_lock)


def _try_lock(descriptor: int, offset: int) -> bool:
    """Returns False if another process holds the byte at `offset`."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
    except (BlockingIOError, PermissionError):
        return False
    return True


@contextlib.contextmanager
def hold_lock(index: int) -> Iterator[None]:
    """Holds lock `index` among this user's processes, if possible within LOCK_TIMEOUT_SECONDS.

    The lock only avoids duplicate work: the daemon locks its socket, and deduplicates models.
    """
    with _thread_lock, contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if directory := _native.make_user_directory():
                file = stack.enter_context(Path(directory, "sessions.lock").open("ab"))
                deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
                while not _try_lock(file.fileno(), index) and time.monotonic() < deadline:
                    time.sleep(POLL_INTERVAL_SECONDS)
        yield


def _try_connect(url: str | None) -> Connection | None:
    try:
        return Connection(url, None, None, None)
    except Error as error:
        if error.code != "unavailable":
            raise
        return None


def _get_socket_url(directory: str) -> str:
    return f"ipc://{directory}/convd.sock"


def _run_daemon(directory: str) -> str | None:
    """Starts the daemon, and returns None once it serves, or else its error messages."""
    idle_timeout = os.environ.get("CONVD_IDLE_TIMEOUT") or DEFAULT_IDLE_TIMEOUT_SECONDS
    options = [f"--on-demand={idle_timeout}", f"--listen={_get_socket_url(directory)}"]
    with Path(directory, "convd.log").open("a+b") as log:
        log_offset = log.tell()
        process = subprocess.run(
            [get_daemon_path(), *options],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            start_new_session=True,
            check=False,
        )
        log.seek(log_offset)
        return log.read().decode(errors="replace").strip() if process.returncode else None


def _start_daemon(directory: str) -> Connection:
    """Connects to the daemon in `directory`, and starts it if it does not run."""
    with hold_lock(0):
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not (connection := _try_connect(_get_socket_url(directory))):
            is_last_attempt = time.monotonic() > deadline
            messages = _run_daemon(directory)
            if connection := _try_connect(_get_socket_url(directory)):
                break
            # A daemon that is exiting holds the socket's lock for a moment.
            if is_last_attempt or (messages is not None and "already serving" not in messages):
                raise Error(f"the daemon did not start: {messages}", "unavailable")
            time.sleep(POLL_INTERVAL_SECONDS)
        return connection


def _connect() -> Connection:
    if os.environ.get("CONVD_URL") or os.environ.get("CONVD_TOKEN"):
        return Connection(None, None, None, None)
    directory = _native.make_user_directory()
    if connection := _try_connect(None):
        return connection
    if not directory:
        raise Error(
            "no convd daemon runs, and none can be started, because neither XDG_RUNTIME_DIR nor "
            "HOME is a directory that belongs to this user and that others cannot write to; set "
            "one of them, or set CONVD_URL",
            "unavailable",
        )
    return _start_daemon(directory)


def get_connection() -> Connection:
    """Returns the connection for a new session. Starts a daemon if none runs or is configured."""
    key = tuple(map(os.environ.get, VARIABLES))
    if connection := _connections.get(key):
        return connection
    return _connections.setdefault(key, _connect())


def restart_daemon(connection: Connection) -> bool:
    """Starts the daemon of `connection` unless it runs. Returns False if it is not on demand."""
    directory = _native.make_user_directory()
    if not directory or connection.url != _get_socket_url(directory):
        return False
    _start_daemon(directory).close()
    return True
