"""Times every feature through C, Python and convctl, on each transport and at several sizes.

The job is a 1x1 convolution of 16 channels, so data transfer dominates the time. Every feature's
result is checked. Requires HAProxy, and a build with -DCONVD_TESTS=ON.
"""

import argparse
import functools
import itertools
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from client_costs import BUILD_DIR, Daemon, open_plain_socket, time_interleaved

FEATURES = {
    "job": "ordinary arrays in and out",
    "resident": "operands and result stay in the daemon",
    "futures": "four jobs submitted, then collected",
    "upload": "an ordinary array",
    "download": "a resident tensor",
    "model": "the job as a loaded network",
}
TRANSPORTS = ("local", "tcp", "tls")
SIDES = {"1K": 4, "1M": 128, "64M": 1024}


class Fixture:
    """Operands of one size: in memory, in files, and as named tensors in the daemon."""

    def __init__(self, daemon, side, directory, seconds):
        import convd

        self.daemon, self.directory, self.seconds = daemon, directory, seconds
        rng = np.random.default_rng(0)
        self.x = rng.integers(-4, 5, (1, 16, side, side)).astype(np.float32)
        self.w = rng.integers(1, 5, (16, 16, 1, 1)).astype(np.float32)
        self.y = (self.w.reshape(16, 16) @ self.x.reshape(16, -1)).reshape(self.x.shape)
        with daemon.connect(token=daemon.token) as client:
            for name in "xwy":
                client.upload(getattr(self, name), name)
                np.save(directory / f"{name}.npy", getattr(self, name))
            graph = convd.Graph()
            client.load_graph(graph, graph.node("conv", graph.input(self.x.shape), self.w), "layer")

    def measure_median(self, action):
        [first_seconds] = time_interleaved(1, 1, action)
        return time_interleaved(max(3, min(20000, int(self.seconds / first_seconds))), 1, action)[0]

    def run_program(self, transport, program, *arguments):
        env = {**self.daemon.make_client_env(transport), "CONVD_TOKEN": self.daemon.token}
        command = [BUILD_DIR / "bin" / program, *arguments]
        return subprocess.check_output(command, env=env, cwd=self.directory)

    def time_c_client(self, feature, transport):
        return float(self.run_program(transport, "feature_matrix", feature, str(self.seconds)))

    def time_python_client(self, feature, transport):
        with self.daemon.connect(transport, token=self.daemon.token) as client:
            x, w, y, model = *map(client.open, "xwy"), client.open_model("layer")

            def run_futures():
                submitted = [client.submit.conv(self.x, self.w) for _ in range(4)]
                return [future.result() for future in submitted][-1]

            use_feature = {
                "job": lambda: client.conv(self.x, self.w),
                "resident": lambda: client.conv(x, w, resident=True),
                "futures": run_futures,
                "upload": lambda: client.upload(self.y),
                "download": y.numpy,
                "model": lambda: model(self.x),
            }[feature]
            assert np.array_equal(client.copy(use_feature()), self.y)
            return self.measure_median(use_feature)

    def time_convctl(self, feature, transport):
        """Times a complete command with its files in the page cache. Returns None for futures."""
        command = {
            "job": "conv x.npy w.npy -o out.npy",
            "resident": "conv @x @w -o @out",
            "upload": "copy y.npy -o @out",
            "download": "copy @y -o out.npy",
            "model": "run layer x.npy -o out.npy",
        }.get(feature)
        if not command:
            return None
        output = self.directory / "out.npy"

        def use_feature(words=command):
            # Replacing a file would wait for the disk.
            output.unlink(missing_ok=True)
            self.run_program(transport, "convctl", *words.split())

        use_feature()
        if command.endswith("@out"):
            use_feature("copy @out -o out.npy")
        assert np.array_equal(np.load(output), self.y)
        return self.measure_median(use_feature)

    def time_baselines(self):
        def copy_through_files():
            (self.directory / "out.npy").unlink(missing_ok=True)
            np.save(self.directory / "out.npy", np.load(self.directory / "x.npy"))

        with open_plain_socket(self.x) as send:
            return {
                "a copy in memory": self.measure_median(
                    functools.partial(np.copyto, self.y.copy(), self.x)
                ),
                "a plain socket": self.measure_median(send),
                "NumPy's load and save": self.measure_median(copy_through_files),
            }


CLIENTS = {
    "C": Fixture.time_c_client,
    "Python": Fixture.time_python_client,
    "convctl": Fixture.time_convctl,
}


def format_duration(seconds):
    if seconds is None:
        return "-"
    return f"{seconds * 1e6:.0f} µs" if seconds < 0.9995e-3 else f"{seconds * 1e3:.1f} ms"


def print_row(*cells):
    print("|", " | ".join(f"{cell:>14}" for cell in cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.epilog = "; ".join(f"{name}: {meaning}" for name, meaning in FEATURES.items())
    for option, choices in [
        ("--feature", FEATURES),
        ("--client", CLIENTS),
        ("--transport", TRANSPORTS),
        ("--size", SIDES),
    ]:
        parser.add_argument(option, nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--seconds", type=float, default=0.1, help="for each cell")
    options = parser.parse_args()

    columns = list(itertools.product(options.client, options.transport))
    with Daemon(tcp=True) as daemon, tempfile.TemporaryDirectory() as directory:
        for size in options.size:
            fixture = Fixture(daemon, SIDES[size], Path(directory), options.seconds)
            print_row(size, *(f"{client}, {transport}" for client, transport in columns))
            print("|---" * (len(columns) + 1) + "|")
            for feature in options.feature:
                times = (
                    CLIENTS[client](fixture, feature, transport) for client, transport in columns
                )
                print_row(feature, *map(format_duration, times))
            baselines = (
                f"{name}, {format_duration(time)}"
                for name, time in fixture.time_baselines().items()
            )
            print(f"\nBaselines: {'; '.join(baselines)}.\n")


if __name__ == "__main__":
    main()
