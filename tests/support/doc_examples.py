"""Extracts and runs the examples in the documentation."""

import re
import subprocess

from daemon_process import ROOT


def read_code_blocks(page, language):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks
    return blocks


def get_command_output(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout
