"""convctl's commands and options produce the same results as the Python client."""

import re
import shlex

import numpy as np
import pytest
from convctl_runner import Convctl

X, W, Y = (2, 4, 9, 8), (6, 4, 3, 3), (2, 6, 7, 6)
JOBS = [
    ("conv", [X, W], "", {}),
    ("conv", [X, W], "--stride 2,1 --dilation=1,2", {"stride": (2, 1), "dilation": (1, 2)}),
    ("conv", [X, W], "--padding 1,2 --direct --tf32", {"padding": (1, 2), "direct": True}),
    ("conv", [X, W], "--padding 0:1,2:0", {"padding": ((0, 1), (2, 0))}),
    ("conv", [X, W], "--padding same --stride 2", {"padding": "same", "stride": 2}),
    ("conv", [X, W], "--padding 1 --padding valid --priority -3 --deadline 60s", {}),
    ("conv", [X, (6, 2, 3, 3)], "--groups 2 --max-workspace 0", {"groups": 2}),
    ("conv", [(2, 9, 4), (6, 4, 3)], "--layout nhwc", {"layout": "nhwc"}),
    ("conv", [(2, 1, 5, 5, 4), (8, 4, 3, 3)], "--layout nchw4", {"layout": "nchw4"}),
    ("conv", [X, W], "--out-layout nhwc", {"out_layout": "nhwc"}),
    ("conv", [X, (3, 3, 4, 6)], "--filter-layout hwio", {"filter_layout": "hwio"}),
    ("conv", [X, W], "--activation clamp:-1:2", {"activation": ("clamp", -1, 2)}),
    ("conv", [X, W], "--activation leaky_relu:.25", {"activation": ("leaky_relu", 0.25)}),
    *[
        ("conv", [X, W], f"--activation {name}", {"activation": name})
        for name in ("relu", "leaky_relu", "sigmoid", "silu", "hard_swish", "gelu")
    ],
    ("conv", [(0, 4, 9, 8), W], "", {}),
    ("conv-backward-data", [Y, W], "--x-shape 2,4,9,8", {"x_shape": X}),
    ("conv-backward-filter", [X, Y], "--w-shape 6x4x3x3", {"w_shape": W}),
    ("deconv", [Y, W], "--stride 2 --output-padding 1,0", {"stride": 2, "output_padding": (1, 0)}),
    ("deconv-backward-data", [X, W], "--x-shape 2,6,7,6", {"x_shape": Y}),
    ("deconv-backward-filter", [Y, X], "--w-shape 6,4,3,3", {"w_shape": W}),
    ("bias-backward", [Y], "", {}),
    ("matmul", [(3, 1, 4, 5), (2, 5, 6)], "", {}),
    ("matmul", [(5,), (5,)], "", {}),
    ("copy", [X], "--out-dtype f16", {"out_dtype": np.float16}),
]


@pytest.fixture
def convctl(tmp_path, daemon):
    return Convctl(tmp_path, daemon)


def save_random_arrays(directory, **shapes):
    """Saves arrays of small integers, so that every plan computes nearly the same sums."""
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes.values()]
    for name, array in zip(shapes, arrays, strict=True):
        np.save(directory / name, array)
    return arrays


@pytest.mark.parametrize(("command", "shapes", "flags", "options"), JOBS)
def test_operator_command_matches_python_client(
    convctl, local_client, tmp_path, command, shapes, flags, options
):
    names = "ab"[: len(shapes)]
    operands = save_random_arrays(tmp_path, **dict(zip(names, shapes, strict=True)))
    convctl(f"{command} {' '.join(f'{name}.npy' for name in names)} -o y.npy {flags}")
    expected = getattr(local_client, command.replace("-", "_"))(*operands, **options)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, atol=2e-3, strict=True)


def test_conv_applies_bias_and_residual_and_prints_report(tmp_path, daemon, transport):
    x, w, bias, residual = save_random_arrays(tmp_path, x=X, w=W, b=(6,), r=Y)
    process = Convctl(tmp_path, daemon, transport).run(
        "conv x.npy w.npy --bias b.npy --residual r.npy -oy.npy --solver naive --report"
    )
    assert re.match(r"y.npy: float32 \[2,6,7,6\] by naive on \S+ in [\d.]+ .?s ", process.stderr)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    expected = np.einsum("nchwij,ocij->nohw", windows, w) + bias[:, None, None] + residual
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected)


def test_named_tensors_can_be_shared_and_deleted(start_daemon, tmp_path):
    daemon = start_daemon(tcp=True)
    owner, other = Convctl(tmp_path, daemon, "tcp"), Convctl(tmp_path, daemon)
    a, b = save_random_arrays(tmp_path, a=(3, 4), b=(4, 5))
    owner("copy b.npy -o @b")
    owner("matmul a.npy @b -o @product --shared")
    assert sorted(entry["name"] for entry in owner.run_json("tensors")[0]) == ["b", "product"]
    assert "product" in owner("tensors")
    other("copy test@product -o c.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "c.npy"), a @ b)

    other("copy a.npy -o @kept --shared")
    assert "administrator" in owner.expect_failure(
        f"delete {other.run_json('status')[0]['tenant']}@kept"
    )
    owner("delete b")
    other("delete test@product @kept")
    assert owner.run_json("tensors") == [[]]
    assert "product" in owner.expect_failure("copy @product -o c.npy")


def test_any_layout_tensor_downloads_in_requested_layout(start_daemon, tmp_path):
    convctl = Convctl(tmp_path, start_daemon())
    (x,) = save_random_arrays(tmp_path, x=X)
    convctl("copy x.npy --out-layout any -o @x")
    convctl("copy @x --out-layout nhwc -o y.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), x.transpose(0, 2, 3, 1))


def test_status_prints_daemon_counters(convctl, tmp_path):
    (status,) = convctl.run_json("status")
    assert status["clients"] >= 1
    assert {"client_bytes", "jobs_done"} <= status.keys()
    assert "jobs_done: " in convctl("status")
    assert "absent" in Convctl(tmp_path).expect_failure("status")


def test_generated_tokens_are_distinct(tmp_path):
    tokens = {Convctl(tmp_path)("token") for _ in range(3)}
    assert len(tokens) == 3
    assert all(re.fullmatch(r"[0-9a-f]{32}\n", token) for token in tokens)


@pytest.mark.parametrize(
    ("line", "status", "expected_message"),
    [
        ("convolve", 2, "convolve is not a command"),
        ("conv x.npy w.npy", 2, "usage: convctl conv X W -o Y"),
        ("conv x.npy -o y.npy", 2, "usage"),
        ("conv x.npy w.npy -o", 2, "--output needs a value"),
        ("conv x.npy w.npy -o y.npy --strides 2", 2, "no option --strides"),
        ("conv x.npy w.npy -o y.npy --stride 1.5", 2, '--stride: "1.5"'),
        ("conv x.npy w.npy -o y.npy --stride 99999999999999999999", 2, "--stride"),
        ("conv x.npy w.npy -o y.npy --padding 1,", 2, "--padding"),
        ("conv x.npy w.npy -o y.npy --layout chwn", 2, "not one of nchw, nhwc"),
        ("conv x.npy w.npy -o y.npy --activation clamp:0", 2, "clamp:LOW:HIGH"),
        ("conv x.npy w.npy -o y.npy --stride 0", 1, "stride"),
        ("conv x.npy w.npy -o y.npy --groups 0", 1, "groups"),
        ("conv x.npy w.npy -o y.npy --groups 2", 1, "channels"),
        ("conv x.npy w.npy -o y.npy --shared", 1, "@NAME"),
        ("conv x.npy w.npy -o nowhere/y.npy", 1, "cannot write nowhere/y.npy"),
        ("conv-backward-data x.npy w.npy -o y.npy", 1, "--x-shape"),
        ("conv x.npy '\x1b[2J.npy' -o y.npy", 1, "\\x1b[2J.npy: No such file"),
    ],
)
def test_usage_errors_are_reported_without_daemon(tmp_path, line, status, expected_message):
    save_random_arrays(tmp_path, x=X, w=W)
    assert expected_message in Convctl(tmp_path).expect_failure(line, status)


def test_help_examples_parse(tmp_path):
    convctl = Convctl(tmp_path)
    text = convctl("--help")
    commands = re.findall(r"^  ([a-z-]+)  ", text, re.MULTILINE)
    assert {job[0] for job in JOBS} < set(commands)
    text += "".join(convctl(f"{command} --help") for command in commands)
    examples = re.findall(r"^  convctl ([^&#\n]*)", text, re.MULTILINE)
    assert len(examples) > len(commands)
    for example in examples:
        process = convctl.run(shlex.join(shlex.split(example)))
        assert process.returncode == 0 or re.search("absent|No such file", process.stderr), example
