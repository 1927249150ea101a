"""Runs convctl against a test's own daemon."""

import json
import os
import shlex
import subprocess

from daemon_process import BUILD_DIR, TIMEOUT_SECONDS

CONVCTL_PATH = BUILD_DIR / "bin/convctl"


class Convctl:
    """Runs convctl in `directory`. Without `daemon`, its URL names a nonexistent socket."""

    def __init__(self, directory, daemon=None, transport="local"):
        self.directory = directory
        env_without_daemon = {**os.environ, "CONVD_URL": f"ipc://{directory}/absent"}
        self.env = daemon.make_client_env(transport) if daemon else env_without_daemon

    def run(self, command_line, **options):
        options = {"text": True, "capture_output": True, "timeout": TIMEOUT_SECONDS, **options}
        return subprocess.run(
            [CONVCTL_PATH, *shlex.split(command_line)], cwd=self.directory, env=self.env, **options
        )

    def start(self, command_line):
        command = [CONVCTL_PATH, *shlex.split(command_line)]
        return subprocess.Popen(
            command, cwd=self.directory, env=self.env, stdout=subprocess.DEVNULL
        )

    def __call__(self, command_line, **options):
        process = self.run(command_line, **options)
        assert process.returncode == 0, process.stderr
        return process.stdout

    def expect_failure(self, command_line, status=1, **options):
        """Asserts that the command exits with `status`, and returns its standard error."""
        process = self.run(command_line, **options)
        assert process.returncode == status, process.stderr
        return process.stderr

    def run_json(self, command_line, **options):
        """Runs the command with --json, and returns the objects that it prints."""
        command, _, arguments = command_line.partition(" ")
        return [
            json.loads(row) for row in self(f"{command} --json {arguments}", **options).splitlines()
        ]


def get_chosen_plan(report):
    (name,) = (plan["plan"] for plan in report["plans"] if plan["chosen"])
    return name
