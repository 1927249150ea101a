"""Generates the manual's table of ONNX operators. As a script, rewrites it in docs/models.md."""

import itertools
import re

from daemon_process import ROOT

MANUAL = ROOT / "docs/models.md"
TABLE_PATTERN = re.compile(r"^\| Initial \| Operators \|\n(\|.*\n)+", re.MULTILINE)


def list_operators():
    """Returns the names in the importer's and the engine's tables that a file may use."""
    paths = [ROOT / "client/onnx/operator_table.c", *ROOT.glob("common/operators/*.h")]
    text = "".join(path.read_text() for path in paths)
    names = set(re.findall(r"\b(?:OPERATOR|X)\(([A-Z]\w*),", text))
    return sorted((name for name in names if not name.endswith("Padded")), key=str.lower)


def format_table():
    groups = itertools.groupby(list_operators(), key=lambda name: name[0])
    rows = (f"| {initial} | {', '.join(f'`{n}`' for n in names)} |\n" for initial, names in groups)
    return "| Initial | Operators |\n|---|---|\n" + "".join(rows)


if __name__ == "__main__":
    MANUAL.write_text(TABLE_PATTERN.sub(format_table(), MANUAL.read_text()))
