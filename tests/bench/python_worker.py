"""Serves a benchmark backend written in Python. worker.h describes the protocol.

A backend is a module with `initialize(threads)`, which returns its name and version, and
`list_candidates(case)`, which yields functions that each build a Candidate or raise.
"""

import importlib
import itertools
import json
import math
import statistics
import sys
from collections.abc import Callable, Iterable
from time import perf_counter_ns

from case import Candidate, Case

SELECTION_SECONDS = 0.006


def measure_median_ns(run: Callable[[], object], seconds: float) -> float:
    warmup_end = perf_counter_ns() + seconds * 1e9 / 4
    run()
    while (now := perf_counter_ns()) < warmup_end:
        run()
    end = now + seconds * 1e9
    times: list[int] = []
    while now < end or not times:
        start = now
        run()
        now = perf_counter_ns()
        times.append(now - start)
    return statistics.median_low(times)


def select_candidate(
    case: Case, builders: Iterable[Callable[[], Candidate]], peer: bool
) -> tuple[Callable[[], Candidate] | None, str]:
    """Returns the builder of the fastest correct candidate, or None, and the protocol reply."""
    best, best_ns, reply = None, math.inf, "unsupported it has no such operator"
    for build in builders:
        try:
            candidate = build()
            ns = measure_median_ns(candidate.run, SELECTION_SECONDS)
        except Exception as error:  # each library raises its own exception types
            if not peer:
                raise
            if not best:
                reply = f"unsupported {' '.join(str(error).split())[:200]}"
            continue
        if ns >= best_ns and peer:
            continue
        if mismatch := case.find_mismatch(candidate.compute_result()):
            if not peer:
                return None, f"wrong {candidate.description}: {mismatch}"
            if not best:
                reply = f"wrong {candidate.description}: {mismatch}"
        elif ns < best_ns:
            best, best_ns, reply = build, ns, f"ready {candidate.description}"
    return best, reply


def make_round_robin(copies: list[Candidate]) -> Callable[[], object]:
    """Returns a function that cycles through `copies`, for cold caches (see measure.h)."""
    for copy in copies:
        copy.run()
    runs = itertools.cycle([copy.run for copy in copies])
    return copies[0].run if len(copies) == 1 else lambda: next(runs)()


def main(name: str, threads: str) -> None:
    backend = importlib.import_module(f"backend_{name}")
    peer = name != "daemon"
    print(backend.initialize(int(threads)), flush=True)
    chosen = None
    for line in sys.stdin:
        command, argument = line.split(" ", 1)
        if command == "time":
            assert chosen
            reply = str(measure_median_ns(chosen, float(argument)))
        else:
            chosen = None
            case = Case(json.loads(argument), peer)
            build, reply = select_candidate(case, backend.list_candidates(case), peer)
            chosen = make_round_robin([build() for _ in range(case.copy_count)]) if build else None
        print(reply, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
