"""Starts a private daemon, which exits with this process."""

from __future__ import annotations

import atexit
import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from convd._client import Client
from convd._connection import Connection
from convd._types import Error

DAEMON = Path(__file__).parent / "bin/convd"


def get_daemon_path() -> Path:
    if not DAEMON.exists():
        raise Error("this copy of pyconvd was built without the daemon", "unsupported")
    return DAEMON


class _Daemon:
    """Runs until its standard input closes: in `stop`, or when this process dies."""

    def __init__(self, options: Sequence[str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._log.close)
        # A new session keeps it from receiving the SIGINT that is meant to interrupt one call.
        self.process = subprocess.Popen(
            [get_daemon_path(), "--private", *options],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,
        )
        _running_daemons.add(self)

    def wait_for_url(self) -> str:
        assert self.process.stdout
        with self.process.stdout as output:
            line = output.readline()
        if not line.startswith(b"ipc://"):
            self.process.wait()
            raise Error(f"the daemon did not start: {self.read_log().strip()}", "unavailable")
        return os.fsdecode(line.rstrip(b"\n"))

    def read_log(self) -> str:
        file = self._log.fileno()
        return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")

    def close_stdin_pipe(self) -> None:
        assert self.process.stdin
        _running_daemons.discard(self)
        self.process.stdin.close()

    def stop(self) -> None:
        if self in _running_daemons:
            self.close_stdin_pipe()
            self.process.wait()


# Tensors and models can outlive their client, so garbage collection does not stop a daemon.
_running_daemons: set[_Daemon] = set()


@atexit.register
def _stop_all() -> None:
    for daemon in list(_running_daemons):
        daemon.stop()


def _close_stdin_pipes() -> None:
    for daemon in list(_running_daemons):
        daemon.close_stdin_pipe()


os.register_at_fork(after_in_child=_close_stdin_pipes)


class PrivateClient(Client):
    """The client that owns a private daemon. Other processes of this user connect to `url`."""

    def __init__(self, daemon: _Daemon, timeout: float | None) -> None:
        self._daemon = daemon
        self.url = daemon.wait_for_url()
        self.pid = daemon.process.pid
        super().__init__(Connection(self.url, "", timeout, None))

    def log(self) -> str:
        """Returns the daemon's log so far."""
        return self._daemon.read_log()

    def close(self) -> None:
        """Disconnects and, in the process that started the daemon, stops it."""
        super().close()
        self._daemon.stop()


def spawn(
    *,
    device: str | Sequence[str] = (),
    threads: int | None = None,
    config: str | os.PathLike[str] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
) -> PrivateClient:
    """Starts a daemon that only this user can reach, and connects to it.

    It exits on the client's `close`, or with this process. `timeout` is as for `connect`, and the
    rest are the daemon's options of the same names.
    """
    options = [f"--device={name}" for name in ([device] if isinstance(device, str) else device)]
    for name, value in [("threads", threads), ("config", config), ("cache-dir", cache_dir)]:
        if value is not None:
            text = os.fspath(value) if isinstance(value, os.PathLike) else value
            options.append(f"--{name}={text}")
    daemon = _Daemon(options)
    try:
        return PrivateClient(daemon, timeout)
    except BaseException:
        daemon.stop()
        raise


def run_daemon() -> NoReturn:
    """Runs the daemon in place of this process, as the wheel's `convd` command."""
    os.execv(DAEMON, ["convd", *sys.argv[1:]])
