"""Times convd beside PyTorch on one GPU, checks every result, and writes a Markdown report."""

import argparse
import sys
import traceback
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS / "support"), str(TESTS / "bench")]

from daemon_process import BUILD_DIR, Daemon  # noqa: E402

sys.path.insert(0, str(BUILD_DIR / "python"))

import convd  # noqa: E402
import report_layers  # noqa: E402
import report_models  # noqa: E402
import torch  # noqa: E402
from report_timing import TIMEOUT_SECONDS, Settings, set_up_torch  # noqa: E402

# The most important sections come first, in case the run is interrupted.
SECTIONS = {
    "resnet": report_models.compare_resnet,
    "tiny": report_models.measure_tiny_job,
    "dense": report_layers.compare_dense_layers,
    "depthwise": report_layers.compare_depthwise_layers,
    "workers": report_models.compare_workers,
    "pause": report_models.measure_after_pause,
    "half": report_layers.compare_half_layers,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", help="cuda:N, hip:N or emulator")
    parser.add_argument("--sections", default=",".join(SECTIONS), help="default: %(default)s")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, for the emulator")
    arguments = parser.parse_args()
    settings = Settings(arguments.device, arguments.rehearse)
    set_up_torch()
    status = 0
    with (
        Daemon(devices=[settings.device]) as daemon,
        daemon.connect(timeout=TIMEOUT_SECONDS) as client,
    ):
        model = client.status()["devices"][0]["model"]
        print(f"# convd {convd.__version__} and PyTorch {torch.__version__} on {model}\n")
        if settings.torch_device.type == "cpu":
            print("**convd ran on the emulator and PyTorch on the CPU; ignore the times.**\n")
        print(
            "Times are medians of interleaved rounds. PyTorch replays CUDA graphs, with "
            "`cudnn.benchmark`, pinned host memory and its faster layout. convd is not tuned."
        )
        for name in arguments.sections.split(","):
            try:
                for line in SECTIONS[name](client, settings):
                    print(line, flush=True)
            except Exception:
                traceback.print_exc()
                status = 1
        print(f"\n## The daemon's log\n\n```\n{daemon.read_log()}```")
    return status


if __name__ == "__main__":
    sys.exit(main())
