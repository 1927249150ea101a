"""Models with many named inputs and separate outputs."""

import subprocess

import convd
import numpy as np
import pytest
from daemon_process import BUILD_DIR
from onnx_builder import make_model, make_node, save_model
from raw_client import NEEDS_EMULATOR, RawClient, pb

INPUT_COUNT = 40
INPUT_NAMES = [f"x{i}" for i in range(INPUT_COUNT)]
OUTPUT_NAMES = [f"y{i}" for i in range(INPUT_COUNT)]


@pytest.fixture
def model_path(tmp_path):
    """Output i is input i minus the next one, so that no two operands can be confused."""
    nodes = [
        make_node("Sub", [name, INPUT_NAMES[(i + 1) % INPUT_COUNT]], [OUTPUT_NAMES[i]])
        for i, name in enumerate(INPUT_NAMES)
    ]
    shapes = dict.fromkeys(INPUT_NAMES, ("n", 3))
    return save_model(make_model(nodes, shapes, OUTPUT_NAMES), tmp_path / "differences.onnx")


def make_inputs(row_count, seed=0):
    return np.random.default_rng(seed).standard_normal((INPUT_COUNT, row_count, 3), np.float32)


def compute_expected(inputs):
    return inputs - np.roll(inputs, -1, axis=0)


# Over TCP, 5,000 rows put some operands in the messages and the others in an arena.
@pytest.mark.parametrize("row_count", [0, 2, 5000])
def test_positional_and_named_runs_agree(client, model_path, row_count):
    model, inputs = client.load_onnx(model_path), make_inputs(row_count)
    expected = compute_expected(inputs)
    np.testing.assert_array_equal(model(*inputs), expected)
    np.testing.assert_array_equal(model.submit(*inputs).result(), expected)
    outputs = model.run(dict(reversed(list(zip(INPUT_NAMES, inputs, strict=True)))))
    assert list(outputs) == OUTPUT_NAMES
    np.testing.assert_array_equal(list(outputs.values()), expected)


def test_outputs_go_to_given_arrays_or_stay_resident(client, model_path):
    model, inputs = client.load_onnx(model_path), make_inputs(4)
    feeds, expected = dict(zip(INPUT_NAMES, inputs, strict=True)), compute_expected(inputs)
    given = {"y3": np.zeros((3, 4), np.float32).T, "y39": client.empty((4, 3))}
    outputs = model.run(feeds, given)
    assert all(outputs[name] is array for name, array in given.items())
    np.testing.assert_array_equal(list(outputs.values()), expected)

    tensors = list(model.run(feeds, resident=True).values())
    np.testing.assert_array_equal(model(*tensors), compute_expected(expected))
    flat = np.zeros(expected.size, np.float32)
    assert model(*inputs, out=flat) is flat
    np.testing.assert_array_equal(flat, expected.ravel())


@NEEDS_EMULATOR
def test_concurrent_runs_on_a_gpu_keep_their_own_operands(start_daemon, model_path):
    daemon = start_daemon(devices=["emulator"], env={"CONVD_EMULATOR": "large_card=1"})
    with daemon.connect() as client:
        model, batches = client.load_onnx(model_path), [make_inputs(2, seed) for seed in range(8)]
        for _ in range(5):
            futures = [model.submit(*inputs) for inputs in batches]
            for inputs, future in zip(batches, futures, strict=True):
                np.testing.assert_array_equal(future.result(), compute_expected(inputs))
        assert client.status()["jobs_merged"] > 0
        assert {layer["name"] for layer in model.explain(*batches[0])} == set(OUTPUT_NAMES)


def test_errors_name_the_operand(local_client, model_path):
    model = local_client.load_onnx(model_path)
    feeds = dict(zip(INPUT_NAMES, make_inputs(2), strict=True))
    shared = np.zeros((2, 3), np.float32)
    renamed = {name.replace("x7", "z"): array for name, array in feeds.items()}
    for inputs, outputs, message in [
        ({**feeds, "x9": np.zeros((2, 4), np.float32)}, {}, r'"x9".*\[2, 4\]'),
        ({**feeds, "x9": np.zeros((2, 3), np.float16)}, {}, '"x9".* float16'),
        ({**feeds, "x9": np.zeros((2, 3))}, {}, '"x9".*float64'),
        (renamed, {}, 'no input "z"'),
        ({"x0": shared}, {}, "takes 40 inputs, but the job has 1"),
        (feeds, {"z": shared}, "no output 'z'"),
        (feeds, {"y1": shared[:1]}, r"output 2 is float32 \[1, 3\]"),
        (feeds, {"y1": shared, "y2": shared}, "output 3 overlaps output 2"),
    ]:
        with pytest.raises(convd.Error, match=message):
            model.run(inputs, outputs)


def test_protocol_lists_operands(daemon, local_client, model_path):
    local_client.load_onnx(model_path, name="differences")
    raw_client, inputs = RawClient(daemon), make_inputs(2)
    operands = [
        {"name": name, "dtype": pb.DTYPE_F32, "shape": x.shape, "data": x.tobytes()}
        for name, x in zip(INPUT_NAMES, inputs, strict=True)
    ]
    job = {
        "operation": pb.OPERATION_GRAPH,
        "graph": raw_client.call(open={"name": "differences"}).graph.graph,
        "inputs": operands[::-1],
        "outputs": [{}] * INPUT_COUNT,
    }
    outputs = raw_client.call(run=job).results[0].outputs
    assert [output.data for output in outputs] == [y.tobytes() for y in compute_expected(inputs)]
    tensors = raw_client.call(submit={**job, "id": 1, "resident": True}).tensors
    assert len({tensor.tensor for tensor in tensors}) == INPUT_COUNT
    for change, message in [
        ({"inputs": [operands[0], *operands[:-1]]}, '"x0" is given twice'),
        ({"outputs": [{}] * 2}, "has 40 outputs, but the job has 2"),
        ({"a": operands[0]}, "cannot have both"),
    ]:
        with pytest.raises(Exception, match=f"invalid_argument: .*{message}"):
            raw_client.call(run={**job, **change})
    raw_client.close()
    local_client.delete("differences")


def test_convctl_takes_inputs_by_name(daemon, model_path, tmp_path):
    inputs = make_inputs(2)
    for name, x in zip(INPUT_NAMES, inputs, strict=True):
        np.save(tmp_path / f"{name}.npy", x)
    arguments = [f"{name}={name}.npy" for name in reversed(INPUT_NAMES)]
    command = [BUILD_DIR / "bin/convctl", "run", model_path, *arguments, "-o", "y.npy"]
    subprocess.run(command, cwd=tmp_path, env=daemon.make_client_env(), check=True)
    outputs = [np.load(tmp_path / f"y.{i}.npy") for i in range(INPUT_COUNT)]
    np.testing.assert_array_equal(outputs, compute_expected(inputs))
