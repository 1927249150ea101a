"""Formats the results of compare.py as Markdown tables and as a chart."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from backends import PEERS

TITLES = {
    "engine": "Engine",
    "daemon": "Through the daemon",
    "onednn": "oneDNN",
    "onnxruntime": "ONNX Runtime",
    "torch": "PyTorch",
}


@dataclass
class Row:
    """The results for one line of the shapes file.

    `peak_ns` is the time that the direct algorithm would take at the f32 peak.
    """

    line: int
    job: dict[str, Any]
    peak_ns: float
    ns: dict[str, float] = field(default_factory=dict)
    description: dict[str, str] = field(default_factory=dict)
    inexact: list[str] = field(default_factory=list)
    noisy: bool = False

    @property
    def best_peer(self) -> str:
        return min((name for name in self.ns if name in PEERS), key=self.ns.__getitem__, default="")

    def compute_speedup(self, name: str) -> float:
        return self.ns[self.best_peer] / self.ns[name]

    def format_label(self) -> str:
        words = [" * ".join("x".join(map(str, self.job[operand])) for operand in "xw")]
        words += [
            f"{key[0]}{max(self.job[key])}" for key in ("stride", "dilation") if key in self.job
        ]
        return " ".join([*words, self.job.get("dtype", "")]).strip()

    def format_cell(self, name: str) -> str:
        if name in self.ns:
            return f"{self.ns[name] / 1e3:.1f}"
        return "inexact" if name in self.inexact else "-"

    def format_progress(self) -> str:
        ratio = f"{self.compute_speedup('engine'):.2f}x" if self.best_peer else "-"
        times = "  ".join(f"{name} {self.format_cell(name)}" for name in self.description)
        versus = f" against {self.description[self.best_peer]}" if self.best_peer else ""
        start = f"{self.line:3} {self.job['class']:15} {self.format_label():38} {ratio:>6}"
        return f"{start}  {times} us  {self.description['engine']}{versus}"


def format_markdown(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def group_by_class(rows: list[Row]) -> dict[str, list[Row]]:
    """Groups by class the rows that at least one peer ran."""
    classes: dict[str, list[Row]] = {}
    for row in rows:
        if row.best_peer:
            classes.setdefault(row.job["class"], []).append(row)
    return classes


def compute_class_speedup(rows: Iterable[Row], name: str) -> float:
    return geometric_mean(row.compute_speedup(name) for row in rows)


def format_class_table(rows: list[Row], convd_backends: list[str]) -> str:
    lines = [["Class", "Shapes"]]
    for name in convd_backends:
        lines[0] += [TITLES[name], "Of peak"]
    lines[0] += ["Engine's worst", "Best peer", "Of peak"]
    classes = group_by_class(rows)
    for title, members in classes.items():
        line = [title, str(len(members))]
        for name in convd_backends:
            peak_fraction = geometric_mean(row.peak_ns / row.ns[name] for row in members)
            line += [f"{compute_class_speedup(members, name):.2f}x", f"{peak_fraction:.0%}"]
        winners = Counter(TITLES[row.best_peer] for row in members).most_common()
        peak_fraction = geometric_mean(row.peak_ns / row.ns[row.best_peer] for row in members)
        line += [f"{min(row.compute_speedup('engine') for row in members):.2f}x"]
        lines.append([*line, ", ".join(winner for winner, _ in winners), f"{peak_fraction:.0%}"])
    ranked = sorted(classes, key=lambda title: compute_class_speedup(classes[title], "engine"))
    if len(ranked) > 2:
        # One class that the peers do not optimise can dominate the mean, so both means are given.
        for title, chosen in [
            ("**Geometric mean**", ranked),
            (f"Without {ranked[-1]}", ranked[:-1]),
        ]:
            line = [title, str(sum(len(classes[class_name]) for class_name in chosen))]
            for name in convd_backends:
                mean = geometric_mean(
                    compute_class_speedup(classes[class_name], name) for class_name in chosen
                )
                line += [f"{mean:.2f}x", ""]
            lines.append([*line, "", "", ""])
    paragraphs = [format_markdown(lines)]
    if lines_without_peer := [str(row.line) for row in rows if not row.best_peer]:
        paragraphs.append(f"No peer ran lines {','.join(lines_without_peer)}.")
    if noisy := [str(row.line) for row in rows if row.noisy]:
        paragraphs.append(f"Times varied widely, as on a busy machine, on lines {','.join(noisy)}.")
    return "\n\n".join(paragraphs)


def format_shape_table(rows: list[Row], names: list[str]) -> str:
    lines = [["Class", "Job", "Ratio", *(f"{TITLES[name]}, µs" for name in names), "Plan"]]
    for row in rows:
        ratio = f"{row.compute_speedup('engine'):.2f}x" if row.best_peer else "-"
        cells = map(row.format_cell, names)
        lines.append(
            [
                row.job["class"],
                f"`{row.format_label()}`",
                ratio,
                *cells,
                f"`{row.description['engine']}`",
            ]
        )
    return format_markdown(lines)


def draw_chart(rows: list[Row], convd_backends: list[str], machine: str, path: Path) -> None:
    """Draws bars from 1x on a logarithmic axis, so that slowdowns and speedups look symmetric."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "convd", "font.size": 9})
    classes = sorted(
        group_by_class(rows).items(), key=lambda item: compute_class_speedup(item[1], "engine")
    )
    figure = Figure(figsize=(7.5, 1.4 + 0.36 * len(classes)), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(convd_backends)
    for index, (name, colour) in enumerate(
        zip(convd_backends, ["#1f5fa8", "#8fb8e3"], strict=False)
    ):
        ratios = [compute_class_speedup(members, name) for _, members in classes]
        positions = [position + 0.4 - (index + 0.5) * height for position in range(len(classes))]
        widths = [ratio - 1 for ratio in ratios]
        bars = axes.barh(positions, widths, height, left=1, color=colour, label=TITLES[name])
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=2, fontsize=7)
    axes.set_xscale("log", base=2)
    axes.use_sticky_edges = False
    axes.margins(x=0.08, y=0.01)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(classes)), [title for title, _ in classes], parse_math=False)
    axes.set_xlabel("Speed against the best peer on each shape, geometric mean")
    axes.set_title(machine, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, metadata={"Date": None})
