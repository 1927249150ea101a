"""Collects the node tests of the `onnx` package, and runs them through a daemon.

As a script, runs the cases whose names match a regular expression, and prints those that do not
pass: onnx_node_cases.py [--device DEVICE] [PATTERN]
"""

import argparse
import collections
import importlib
import os
import pickle
import re
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

CACHE_DIRECTORY = Path(os.environ.get("CONVD_MODEL_CACHE", Path.home() / ".cache/convd/models"))
TYPE_NAMES = "FLOAT FLOAT16 BFLOAT16 DOUBLE INT8 UINT8 INT16 INT32 INT64 BOOL"
SUPPORTED_TYPES = set(map(onnx.TensorProto.DataType.Value, TYPE_NAMES.split()))


class Case(NamedTuple):
    name: str
    model: bytes
    inputs: list
    outputs: list
    rtol: float
    atol: float


def convert_to_array(value):
    is_message = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_message else np.asarray(value)


def generate_cases(modules=None):
    """Yields the cases whose inputs and outputs are tensors of the supported types.

    `modules` selects modules of onnx.backend.test.case.node; importing all takes many seconds.
    """
    from onnx.backend.test.case import node

    with warnings.catch_warnings(action="ignore"):
        if modules:
            first = len(node._NodeTestCases)
            for module in modules:
                importlib.import_module(f"{node.__name__}.{module}")
        tests = node._NodeTestCases[first:] if modules else node.collect_testcases(None)
    for test in tests:
        ports = (*test.model.graph.input, *test.model.graph.output)
        if all(port.type.tensor_type.elem_type in SUPPORTED_TYPES for port in ports):
            inputs, outputs = ([*map(convert_to_array, values)] for values in test.data_sets[0])
            name, model = test.name.removeprefix("test_"), test.model.SerializeToString()
            yield Case(name, model, inputs, outputs, test.rtol, test.atol)


def assert_outputs_match(case, outputs):
    for actual, expected in zip(outputs, case.outputs, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
            f"got {actual.dtype}{actual.shape}, expected {expected.dtype}{expected.shape}"
        )
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected)
        else:
            # ONNX's own runner has these tolerances: two units in the last place for bfloat16.
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(
                actual.astype(float), expected.astype(float), rtol, case.atol
            )


def passes_on_onnx_runtime(case):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(case.model, options)
        names = [port.name for port in session.get_inputs()]
        assert_outputs_match(case, session.run(None, dict(zip(names, case.inputs, strict=True))))
    except Exception:
        return False
    return True


def load_cases():
    """Returns the cases, and the names of those that ONNX Runtime passes. Caches both."""
    path = CACHE_DIRECTORY / f"node-cases-{onnx.__version__}.pickle"
    if not path.exists():
        cases = list(generate_cases())
        baseline = {case.name for case in cases if passes_on_onnx_runtime(case)}
        path.parent.mkdir(parents=True, exist_ok=True)
        staging = path.with_suffix(f".{os.getpid()}")
        staging.write_bytes(pickle.dumps(([*map(tuple, cases)], baseline)))
        staging.rename(path)
    cases, baseline = pickle.loads(path.read_bytes())
    return [*map(Case._make, cases)], baseline


def run_case(client, case):
    """Returns an outcome (passed, rejected, failed or wrong) and a message.

    A rejected case does not load, and its error names what is missing. A failed one has any other
    error.
    """
    import convd

    try:
        model = client.load_onnx(case.model)
    except convd.Error as error:
        message = str(error)
        return "rejected" if error.code == "unsupported" else "failed", message
    try:
        outputs = model(*case.inputs)
    except convd.Error as error:
        return "failed", str(error)
    try:
        assert_outputs_match(case, outputs if len(case.outputs) > 1 else [outputs])
    except AssertionError as error:
        return "wrong", " ".join(str(error).split())[:300]
    return "passed", ""


def main():
    from daemon_process import BUILD_DIR, Daemon

    sys.path.insert(0, str(BUILD_DIR / "python"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    cases, baseline = load_cases()
    counts = collections.Counter()
    with Daemon(devices=[arguments.device]) as daemon, daemon.connect() as client:
        for case in cases:
            if re.search(arguments.pattern, case.name):
                outcome, message = run_case(client, case)
                mark = "" if case.name in baseline else "*"
                counts[outcome + mark] += 1
                if outcome != "passed":
                    print(f"{outcome}{mark} {case.name}: {message}")
    print(dict(sorted(counts.items())), "(* ONNX Runtime does not pass these)")


if __name__ == "__main__":
    main()
