"""Runs clang-tidy on a build's C sources: usage: tidy.py BUILD_DIR [FILE]...

A kernel is compiled for several instruction sets. It is checked for one of them, chosen
round-robin, so that every set's header is checked too.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def main(build_dir: str, *file_names: str) -> int:
    build = Path(build_dir).resolve()
    commands: dict[Path, list[dict[str, str]]] = {}
    for command in json.loads((build / "compile_commands.json").read_text()):
        source = Path(command["file"])
        # Clang cannot read GCC's precompiled header.
        command["command"] = re.sub(r" -include \S*cmake_pch\.h", "", command["command"])
        if source.suffix == ".c" and not source.is_relative_to(build):
            commands.setdefault(source, []).append(command)
    selected_commands = [
        variants[index % len(variants)] for index, variants in enumerate(commands.values())
    ]
    sources = [Path(name).resolve() for name in file_names] or list(commands)

    with tempfile.TemporaryDirectory() as directory:
        (Path(directory) / "compile_commands.json").write_text(json.dumps(selected_commands))

        def check_source(source: Path) -> bool:
            tidy = subprocess.run(
                ["clang-tidy-22", "--quiet", "-p", directory, source],
                capture_output=True,
                text=True,
            )
            if tidy.returncode:
                print(tidy.stdout or tidy.stderr, flush=True)
            return tidy.returncode == 0

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            failure_count = list(pool.map(check_source, sources)).count(False)
    print(f"clang-tidy: {failure_count} of {len(sources)} files failed")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
