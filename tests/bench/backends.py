"""Runs each benchmarked backend in its own processes, which are stopped between its requests.

A backend may therefore spin between calls, as it would in a real network, without disturbing the
others.
"""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from case import BUILD_DIR, ROOT

PEERS = ("onednn", "onnxruntime", "torch")
PR_SET_PDEATHSIG = 1
# Each library's environment variables that cap the instruction set. ONNX Runtime has none.
ISA_ENVIRONMENTS = {
    "avx2": {
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    },
    "avx512": {},
}


def set_parent_death_signal() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


class Backend:
    def __init__(self, name: str, threads: int, isa: str | None) -> None:
        self.name = name
        self._cleanup = contextlib.ExitStack()
        env = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
        env |= {"CONVD_ISA": isa, **ISA_ENVIRONMENTS[isa]} if isa else {}
        if name in ("onednn", "torch"):
            env |= {"OMP_NUM_THREADS": str(threads), "OMP_WAIT_POLICY": "active"}
            env |= {"OMP_PROC_BIND": "true"}
        if name in PEERS:
            # Keeps freed memory mapped, so that newly allocated results cause no page faults.
            env |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}

        self._processes: list[subprocess.Popen[Any]] = []
        if name == "daemon":
            sys.path.append(str(ROOT / "tests/support"))
            from daemon_process import Daemon

            daemon = self._cleanup.enter_context(Daemon("--threads", str(threads), env=env))
            self._processes.append(daemon.process)
            env |= {"CONVD_URL": daemon.url, "PYTHONPATH": str(BUILD_DIR / "python")}
        command: list[str | Path] = (
            [BUILD_DIR / f"bin/{name}_worker"]
            if name in ("engine", "onednn")
            else [sys.executable, Path(__file__).with_name("python_worker.py"), name]
        )
        self._worker = subprocess.Popen(
            [*command, str(threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=env,
            preexec_fn=set_parent_death_signal,
        )
        self._processes.append(self._worker)
        self._cleanup.callback(self._worker.wait)
        self._cleanup.callback(self._worker.kill)
        self.version = self._send_request("")

    def close(self) -> None:
        self._cleanup.close()

    @contextlib.contextmanager
    def _resume_processes(self) -> Iterator[None]:
        for process in self._processes:
            process.send_signal(signal.SIGCONT)
        try:
            yield
        finally:
            for process in self._processes:
                process.send_signal(signal.SIGSTOP)

    def _send_request(self, request: str) -> str:
        assert self._worker.stdin and self._worker.stdout
        with self._resume_processes():
            self._worker.stdin.write(request)
            self._worker.stdin.flush()
            reply: str = self._worker.stdout.readline()
        if not reply:
            raise SystemExit(f"{self.name} exited with status {self._worker.wait()}. {request}")
        return reply.strip()

    def prepare(self, job: dict[str, Any]) -> tuple[str, str]:
        """Returns "ready" and the method, or "unsupported" or "wrong" and the reason."""
        state, detail = self._send_request(f"prepare {json.dumps(job)}\n").split(" ", 1)
        return state, detail

    def time_ns(self, seconds: float) -> float:
        return float(self._send_request(f"time {seconds}\n"))
