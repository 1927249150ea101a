"""Times whole networks through the daemon against ONNX Runtime in process, and checks the results.

Each backend has all the cores, and reads the same aligned input in place. They alternate, and each
one's figure is its lowest per-round median.
"""

import argparse
import functools
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))
from daemon_process import BUILD_DIR, Daemon

sys.path.insert(0, str(BUILD_DIR / "python"))

TARGETS = {"resnet18": 2, "resnet50": 1.35, "mobilenetv2": 1.35, "unet": 2}
# Pretrained, from the model cache. MiniLM reads 128 tokens.
TRANSFORMERS = {
    "vit": "vit.torchscript",
    "minilm": "minilm.model",
    "whisper": "whisper_encoder.torchscript",
}
TARGETS |= dict.fromkeys(TRANSFORMERS, 1.2)
OTHER_NETWORKS = ["mobilenetv3", "efficientnet", "regnet", "convnext", "densenet", "dcgan"]
# Lets the other backend's threads stop spinning.
IDLE_SECONDS = 0.05


def export_network(name, batch, directory):
    """Exports the network with fixed shapes, ONNX Runtime's best case, and returns the path."""
    if name in TRANSFORMERS:
        import model_zoo

        return model_zoo.get_model_directory(TRANSFORMERS[name]) / "model.onnx"
    path = directory / f"{name}-{batch}.onnx"
    if not path.exists():
        import torch
        import torch_models

        directory.mkdir(parents=True, exist_ok=True)
        example, partial = (
            torch.randn(torch_models.get_input_shape(name, batch)),
            path.with_suffix(".part"),
        )
        torch_models.export_model(
            torch_models.build_model(name), example, partial, dynamo=False, dynamic_axes=()
        )
        partial.rename(path)
    return path


def time_round(run, seconds):
    time.sleep(IDLE_SECONDS)
    run()
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def make_inputs(client, model, path, batch):
    """Returns shared arrays by name: a cached model's last sample, or random numbers."""
    if samples := sorted(path.parent.glob("inputs-*.npz")):
        arrays = {name: x[:1].repeat(batch, 0) for name, x in np.load(samples[-1]).items()}
    else:
        ((name, shape),) = model.inputs
        arrays = {name: np.random.default_rng(0).standard_normal(shape, np.float32)}
    inputs = {name: client.empty(x.shape, x.dtype) for name, x in arrays.items()}
    for name, x in arrays.items():
        inputs[name][...] = x
    return inputs


def compare_backends(client, path, arguments):
    model = client.load_onnx(path)
    inputs = make_inputs(client, model, path, arguments.batch)
    options = ort.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    run_convd, run_peer = (
        functools.partial(model.run, inputs),
        functools.partial(session.run, None, inputs),
    )
    (expected,) = run_peer()
    (actual,) = run_convd().values()
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    if not error <= 1e-4:
        sys.exit(f"{path}: the results differ by {error:.1e}")
    round_medians = [
        [time_round(run, arguments.seconds) for run in (run_convd, run_peer)]
        for _ in range(arguments.rounds)
    ]
    return *np.min(round_medians, 0), error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=[*TARGETS, *OTHER_NETWORKS], help="default: %(default)s")
    add("--batch", type=int, default=1)
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--rounds", type=int, default=5, help="timing rounds per backend (5)")
    add("--seconds", type=float, default=0.3, help="seconds per round (0.3)")
    add("--folder", type=Path, default=BUILD_DIR / "networks", help="directory for ONNX files")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*TARGETS, *OTHER_NETWORKS}:
        parser.error(f"unknown network: {', '.join(unknown)}")
    paths = [export_network(name, arguments.batch, arguments.folder) for name in arguments.names]

    print(f"| Network | convd, ms | ONNX Runtime {ort.__version__}, ms | Ratio | Target | Error |")
    print("|---|---|---|---|---|---|")
    with Daemon("--threads", str(arguments.threads)) as daemon, daemon.connect() as client:
        for name, path in zip(arguments.names, paths, strict=True):
            convd_seconds, peer_seconds, error = compare_backends(client, path, arguments)
            cells = [
                name,
                f"{convd_seconds * 1e3:.2f}",
                f"{peer_seconds * 1e3:.2f}",
                f"{peer_seconds / convd_seconds:.2f}",
            ]
            print(
                "|",
                " | ".join([*cells, str(TARGETS.get(name, 1)), f"{error:.0e}"]),
                "|",
                flush=True,
            )


if __name__ == "__main__":
    main()
