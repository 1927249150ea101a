"""Times convd beside oneDNN, ONNX Runtime and PyTorch on a shapes file, and checks every result."""

import argparse
import contextlib
import json
import os
import statistics
import sys
from pathlib import Path
from typing import Any

from backends import ISA_ENVIRONMENTS, PEERS, Backend
from case import ROOT, library
from summary import Row, draw_chart, format_class_table, format_shape_table

# A peer that is this many times slower than the best peer is not timed again.
MAX_PEER_SLOWDOWN = 2.5
# A median round this many times slower than the fastest indicates other load on the machine.
NOISE_RATIO = 1.5


def split_names(text: str) -> list[str]:
    return text.split(",")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tests/bench/run.sh", description=__doc__)
    add = parser.add_argument
    add("shapes", nargs="?", type=Path, default=ROOT / "tests/shapes.jsonl")
    add("--class", dest="classes", type=split_names, metavar="A,B", help="only these classes")
    add("--line", dest="lines", type=split_names, metavar="N,M", help="only these lines")
    add(
        "--peers",
        type=split_names,
        default=PEERS,
        metavar="A,B",
        help=f"default: {','.join(PEERS)}",
    )
    add("--no-daemon", action="store_true", help="time the engine only in process")
    add("--layout", choices=["best", "nchw", "nhwc"], default="best", help="for all backends")
    add("--isa", choices=ISA_ENVIRONMENTS, help="the highest instruction set, for all backends")
    add("--not-resident", action="store_true", help="all backends pack weights in every call")
    add("--cold", action="store_true", help="run all backends with cold caches")
    add("--cold-mib", type=int, default=96, help="MiB of operands for --cold (96)")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--rounds", type=int, default=5, help="timing rounds per backend (5)")
    add("--seconds", type=float, default=0.02, help="seconds per round (0.02)")
    add("--markdown", type=Path, metavar="FILE", help="write the tables here too")
    add("--chart", type=Path, metavar="FILE", help="draw the ratios, as SVG or PNG")
    arguments = parser.parse_args()
    if unknown := set(arguments.peers) - set(PEERS):
        parser.error(f"unknown peer: {', '.join(unknown)}")
    if arguments.isa == "avx2" and "onnxruntime" in arguments.peers:
        with open("/proc/cpuinfo") as cpuinfo:
            if "avx512f" in cpuinfo.read():
                print("ONNX Runtime cannot be limited to AVX2, so it is skipped.")
                arguments.peers = [peer for peer in arguments.peers if peer != "onnxruntime"]
    return arguments


def read_jobs(arguments: argparse.Namespace) -> dict[int, dict[str, Any]]:
    jobs = {}
    for line_number, line in enumerate(arguments.shapes.read_text("utf-8-sig").splitlines(), 1):
        if not line.strip() or (arguments.lines and str(line_number) not in arguments.lines):
            continue
        job = {"class": "other", **json.loads(line), "layout": arguments.layout}
        job["cold_mib"] = arguments.cold_mib if arguments.cold else 0
        if not arguments.classes or job["class"] in arguments.classes:
            jobs[line_number] = {**job, "resident": False} if arguments.not_resident else job
    if not jobs:
        raise SystemExit(f"no line of {arguments.shapes} matches --class and --line")
    return jobs


def benchmark_row(row: Row, backends: list[Backend], round_count: int, seconds: float) -> None:
    """Records each backend's lowest per-round median, because other load only adds time."""
    running = []
    for backend in backends:
        state, row.description[backend.name] = backend.prepare(row.job)
        if state == "ready":
            running.append(backend)
        elif backend.name not in PEERS:
            raise SystemExit(f"line {row.line}: {backend.name}: {row.description[backend.name]}")
        elif state == "wrong":
            row.inexact.append(backend.name)
    samples: dict[str, list[float]] = {}
    for round_index in range(round_count):
        for backend in running:
            samples.setdefault(backend.name, []).append(backend.time_ns(seconds))
            row.ns[backend.name] = min(samples[backend.name])
        if round_index > 0 and row.best_peer:
            limit = MAX_PEER_SLOWDOWN * row.ns[row.best_peer]
            running = [
                backend
                for backend in running
                if backend.name not in PEERS or row.ns[backend.name] < limit
            ]
        running = running[1:] + running[:1]
    row.noisy = any(statistics.median(ns) > NOISE_RATIO * min(ns) for ns in samples.values())


def main() -> None:
    arguments = parse_arguments()
    jobs = read_jobs(arguments)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])
    convd_backends = ["engine"] if arguments.no_daemon else ["engine", "daemon"]
    rows = []
    with contextlib.ExitStack() as stack:
        backends = [
            stack.enter_context(contextlib.closing(Backend(name, arguments.threads, arguments.isa)))
            for name in [*convd_backends, *arguments.peers]
        ]
        model = backends[0].version
        peak = max(
            library.measure_machine_peak(model.encode(), arguments.threads) for _ in range(3)
        )
        header = f"{model}; measured f32 peak {2 * peak:.0f} GFLOP/s. Peers: "
        header += ", ".join(backend.version for backend in backends if backend.name in PEERS)
        header += f". Layout: {arguments.layout}. Weights "
        header += "packed in every call." if arguments.not_resident else "packed beforehand."
        header += " Cold caches." if arguments.cold else ""
        print(header, flush=True)
        for line_number, job in jobs.items():
            row = Row(
                line_number, job, library.count_multiply_adds(json.dumps(job).encode()) / peak
            )
            benchmark_row(row, backends, arguments.rounds, arguments.seconds)
            rows.append(row)
            print(row.format_progress(), file=sys.stderr, flush=True)

    print(f"\n{format_class_table(rows, convd_backends)}")
    if arguments.markdown:
        tables = [
            header,
            format_class_table(rows, convd_backends),
            format_shape_table(rows, [*convd_backends, *arguments.peers]),
        ]
        arguments.markdown.write_text("\n\n".join(tables) + "\n")
    if arguments.chart:
        draw_chart(rows, convd_backends, model, arguments.chart)


if __name__ == "__main__":
    main()
