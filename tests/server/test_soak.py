"""Runs local and TCP clients of two tenants, and checks for hangs, wrong results and leaks."""

import collections
import contextlib
import faulthandler
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from daemon_process import TIMEOUT_SECONDS, wait_until
from raw_client import (
    count_descriptors,
    get_relay_pid,
    is_sanitized,
    read_process_status,
    wait_for_status,
)

TOKENS = {"a": "a" * 32, "b": "b" * 32}
CLIENTS = [
    ("mixed", "local", "a"),
    ("mixed", "tcp", "a"),
    ("mixed", "local", "b"),
    ("threaded", "tcp", "b"),
    ("killed", "local", "a"),
    ("killed", "tcp", "b"),
]
# The first round touches the threads' scratch memory and fills the planner's cache.
MAX_FIRST_ROUND_GROWTH_KIB = 32 * 1024
MAX_LATER_GROWTH_KIB = 8 * 1024


def run_clients(daemon, observer, seconds, first_seed):
    """Runs CLIENTS for `seconds`, checks the daemon's health meanwhile, and sums their counts."""
    with contextlib.ExitStack() as stack:
        processes = []
        for seed, (role, transport, tenant) in enumerate(CLIENTS, first_seed):
            script = Path(__file__).with_name("soak_clients.py")
            process = subprocess.Popen(
                [sys.executable, script, role, str(seconds), str(seed)],
                env={**daemon.make_client_env(transport), "CONVD_TOKEN": TOKENS[tenant]},
                stdout=subprocess.PIPE,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)

        def check_progress():
            observer.assert_serving()
            assert observer.get_status()["healthy"]
            statuses = [process.poll() for process in processes]
            assert not any(statuses), f"a client failed: {statuses}"
            time.sleep(0.05)
            return None not in statuses

        wait_until(check_progress, "the clients to finish", seconds + 2 * TIMEOUT_SECONDS)
        counts = [collections.Counter(json.load(process.stdout)) for process in processes]
    return sum(counts, collections.Counter())


def measure_usage(daemon):
    # After a second without requests, the daemon and the relay have returned freed memory and
    # closed finished connections, such as the one that checked that the relay listens.
    time.sleep(1.5)
    pids = [daemon.pid, get_relay_pid(daemon)]
    return {
        "pids": pids,
        "descriptors": [count_descriptors(pid) for pid in pids],
        "resident_kib": [read_process_status(pid, "RssAnon") for pid in pids],
        "shared_kib": read_process_status(daemon.pid, "RssShmem"),
    }


@pytest.mark.parametrize(
    ("round_count", "round_seconds", "lease_seconds"),
    [pytest.param(1, 2, 2, id="short"), pytest.param(10, 60, 5, id="long", marks=pytest.mark.full)],
)
def test_mixed_load_stays_correct_and_does_not_leak(
    start_daemon, connect_raw, round_count, round_seconds, lease_seconds
):
    # The long run outlasts pytest's faulthandler_timeout, and each round has a timeout of its own.
    faulthandler.cancel_dump_traceback_later()
    config = f"[daemon]\nlease_seconds = {lease_seconds}\n"
    config += "".join(f"[tenant {name}]\ntoken = {token}\n" for name, token in TOKENS.items())
    daemon = start_daemon("--threads", "2", tcp=True, config=config, devices=["cpu"])
    observer = connect_raw(daemon)
    observer.assert_serving()
    initial = measure_usage(daemon)
    max_resident_kib = np.add(initial["resident_kib"], MAX_FIRST_ROUND_GROWTH_KIB)
    for round_index in range(round_count):
        counts = run_clients(daemon, observer, round_seconds, round_index * len(CLIENTS))
        wait_for_status(observer, clients=1, client_bytes=0, host_used_bytes=0, jobs_unfinished=0)
        usage = measure_usage(daemon)
        print(f"round {round_index}: {dict(counts)} {usage}")
        assert (usage["pids"], usage["descriptors"]) == (initial["pids"], initial["descriptors"])
        assert usage["shared_kib"] == 0
        assert is_sanitized(daemon.pid) or (usage["resident_kib"] < max_resident_kib).all()
        if round_index == 0:
            max_resident_kib = np.add(usage["resident_kib"], MAX_LATER_GROWTH_KIB)
