"""`convctl top`."""

import fcntl
import os
import pty
import re
import signal
import struct
import subprocess
import termios

from convctl_runner import CONVCTL_PATH, Convctl
from daemon_process import TIMEOUT_SECONDS, wait_until
from raw_client import make_long_running_job

ALICE_TOKEN = "alice-0123456789abcdef"


def find_row(frame, first_cell):
    """Returns the cells, by heading, of the table row that starts with `first_cell`."""
    for table in frame.split("\n\n"):
        headings, *rows = (re.split(r"  +", line) for line in table.splitlines() or [""])
        for cells in rows:
            if cells[0] == first_cell:
                return dict(zip(headings, cells, strict=True))
    return None


def test_top_prints_plain_frames_to_pipe(start_daemon, connect_raw, tmp_path):
    daemon = start_daemon(
        "--threads",
        "1",
        config=f"[tenant alice]\ntoken = {ALICE_TOKEN}\nweight = 3",
        devices=["cpu"],
        tcp=True,
    )
    alice = connect_raw(daemon, token=ALICE_TOKEN)
    for job in range(1, 4):
        alice.call(submit=make_long_running_job(id=job))

    def get_busy_frame():
        frame = Convctl(tmp_path, daemon)("top --interval 0.1")
        return (
            int(find_row(frame, "cpu")["BUSY%"]) > 0
            and int(find_row(frame, "alice")["DEVICE%"]) > 0
            and frame
        )

    frame = wait_until(get_busy_frame, "a frame that shows the load")
    assert "\033" not in frame and frame.count("convd ") == 1
    assert {"HEALTH": "ok", "RUNNING": "2", "QUEUED": "1"}.items() <= find_row(frame, "cpu").items()
    assert {"UNFINISHED": "3", "WEIGHT": "3"}.items() <= find_row(frame, "alice").items()
    assert re.search(r"thread 0 +[1-9]\d*%", frame)
    assert len(re.findall(r"alice +(running|queued) +cpu +naive", frame)) == 3

    frames = Convctl(tmp_path, daemon, "tcp")("top --interval 10ms -n 3")
    assert frames.count("convd ") == 3
    assert "alice" not in frames and "naive" not in frames


def test_top_redraws_within_terminal_size(daemon):
    master_fd, terminal_fd = pty.openpty()
    fcntl.ioctl(terminal_fd, termios.TIOCSWINSZ, struct.pack("4H", 6, 40, 0, 0))
    command = [CONVCTL_PATH, "top", "--url", daemon.url, "--interval", "10ms"]
    with subprocess.Popen(command, stdout=terminal_fd, env={**os.environ, "TERM": "xterm"}) as top:
        os.close(terminal_fd)
        output = ""
        while output.count("\033[H") < 3:
            output += os.read(master_fd, 4096).decode()
        top.send_signal(signal.SIGTERM)
        assert top.wait(TIMEOUT_SECONDS) == -signal.SIGTERM
    os.close(master_fd)
    lines = re.sub(r"\033\[[KJ]", "", output.split("\033[H")[1]).splitlines()
    assert len(lines) == 5 and max(map(len, lines)) == 39
    assert lines[3].startswith("DEVICE")


def test_top_fails_without_a_daemon(tmp_path):
    assert "absent" in Convctl(tmp_path).expect_failure("top --timeout 0.1")
