"""Checks that the includes between the source layers go one way: usage: check_layers.py [ROOT]

A file may include headers of its own layer and of the layers that `DEPENDENCIES` gives for it,
directly or transitively. Tests may include any header.
"""

import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

# Maps each layer to the layers directly below it. A layer is named by a path prefix, and a file
# belongs to the layer with the longest matching prefix.
DEPENDENCIES: dict[str, list[str]] = {
    "common/": [],
    "proto/": ["common/"],
    "engine/shape/": ["common/"],
    "engine/": ["engine/shape/"],  # The top level and engine/solvers/.
    "engine/graph/": ["engine/"],
    "engine/cpu/": ["engine/graph/"],
    "engine/gpu/": ["engine/cpu/"],
    "engine/device_registry.": ["engine/gpu/"],
    "engine/tuning/": ["engine/"],
    "server/util/": ["proto/", "engine/device_registry.", "engine/tuning/"],
    "server/config/": ["server/util/"],
    "server/transport/": ["server/config/"],
    "server/state/": ["server/transport/"],
    "server/jobs/": ["server/state/"],
    "server/monitoring/": ["server/jobs/"],
    "server/rpc/": ["server/monitoring/"],
    "server/inference/": ["server/rpc/"],
    "server/endpoints/": ["server/inference/"],
    "server/": ["server/endpoints/"],
    "client/include/": [],
    "client/lib/base/": ["client/include/", "proto/", "engine/shape/"],
    "client/lib/transport/": ["client/lib/base/"],
    "client/lib/memory/": ["client/lib/transport/"],
    "client/lib/jobs/": ["client/lib/memory/"],
    "client/lib/models/": ["client/lib/jobs/"],
    "client/lib/": ["client/lib/models/"],
    "client/": ["client/lib/"],  # convctl, the ONNX importer, the Python module and the examples.
}
SOURCE_SUFFIXES = {".c", ".h", ".cpp", ".cu", ".cuh"}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def find_layer(path: str) -> str | None:
    """Returns the layer of `path`, which is relative to the root, or None if it has none."""
    return max((layer for layer in DEPENDENCIES if path.startswith(layer)), key=len, default=None)


@cache
def find_allowed_layers(layer: str) -> frozenset[str]:
    """Returns `layer` and every layer below it."""
    return frozenset({layer}).union(*map(find_allowed_layers, DEPENDENCIES[layer]))


def find_violations(root: Path) -> Iterator[str]:
    """Yields a message for each include of a project file that the including layer may not use."""
    for directory in sorted({layer.split("/")[0] for layer in DEPENDENCIES}):
        for source in sorted((root / directory).rglob("*")):
            name = source.relative_to(root).as_posix()
            layer = find_layer(name)
            if source.suffix not in SOURCE_SUFFIXES or layer is None:
                continue
            for line_number, line in enumerate(source.read_text().splitlines(), 1):
                if not (match := INCLUDE.match(line)):
                    continue
                sibling = source.parent / match[1]
                header = os.path.relpath(sibling if sibling.exists() else root / match[1], root)
                # A generated header has a layer but no file; a system header has neither.
                header_layer = find_layer(header)
                is_project_file = header_layer is not None or (root / header).is_file()
                if is_project_file and header_layer not in find_allowed_layers(layer):
                    yield f"{name}:{line_number}: layer {layer} must not include {header}"


def main(root: str = str(Path(__file__).resolve().parents[1])) -> int:
    violations = list(find_violations(Path(root).resolve()))
    for violation in violations:
        print(violation, file=sys.stderr)
    return int(bool(violations))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
