"""The node tests of the `onnx` package, with their inputs as inputs."""

import collections
import itertools
import re

import numpy as np
import onnx_operator_table
import pytest
from daemon_process import BUILD_DIR, Daemon

onnx = pytest.importorskip("onnx", reason="the onnx package is missing")
node_cases = pytest.importorskip("onnx_node_cases")

MIN_PASSED_FRACTION = 0.8
MAX_EMULATED_ELEMENTS = 8192
HALF_ATTENTION_CASE = "attention_4d_causal_fp16_expanded"
# The modules of onnx.backend.test.case.node for the importer's own translations.
QUICK_MODULES = (
    "add",
    "compress",
    "concat",
    "constant",
    "constantofshape",
    "conv",
    "convtranspose",
    "depthtospace",
    "equal",
    "expand",
    "flatten",
    "gather",
    "gemm",
    "globalaveragepool",
    "hardsigmoid",
    "if_",
    "matmul",
    "mean",
    "nonmaxsuppression",
    "nonzero",
    "pad",
    "prelu",
    "reshape",
    "shape",
    "size",
    "slice",
    "spacetodepth",
    "split",
    "squeeze",
    "transpose",
    "unsqueeze",
    "upsample",
    "where",
)
# ONNX Runtime also fails these. The first expects the result of a float64 log1p, which even the
# operator's function body does not compute. The second counts positions beyond the padding.
DISPUTED_CASES = re.compile(
    "logsoftmax_small_log_probability_float(32|64)"
    "|averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
)


@pytest.fixture(scope="module")
def emulator():
    if not list(BUILD_DIR.glob("lib/**/*emulator*.so")):
        pytest.skip("the GPU emulator was not built")
    with Daemon(devices=["emulator"]) as daemon, daemon.connect() as client:
        yield client


def run_cases(client, cases):
    """Returns the message of each case, by outcome and name."""
    results = collections.defaultdict(dict)
    for case in cases:
        outcome, message = node_cases.run_case(client, case)
        results[outcome][case.name] = message
    return results


def test_translated_operators_pass(local_client):
    cases = [
        case for case in node_cases.generate_cases(QUICK_MODULES) if "expanded" not in case.name
    ]
    results = run_cases(local_client, cases)
    assert len(results.pop("passed")) > len(QUICK_MODULES)
    assert not results


def check_all_cases(client, is_selected):
    pytest.importorskip("onnxruntime", reason="ONNX Runtime is not installed")
    cases, baseline = node_cases.load_cases()
    cases = list(filter(is_selected, cases))
    baseline &= {case.name for case in cases}
    results = run_cases(client, cases)
    assert [
        name for name in results["wrong"] if name in baseline or not DISPUTED_CASES.match(name)
    ] == []
    assert not results["failed"]
    for name, message in results["rejected"].items():
        assert re.search(r'convd does not support: \w.* at "', message), name
    assert len(baseline & set(results["passed"])) >= MIN_PASSED_FRACTION * len(baseline) > 1000


@pytest.mark.full
def test_every_case_passes_or_is_rejected_by_name(local_client):
    check_all_cases(local_client, lambda case: True)


@pytest.mark.full
def test_every_small_case_passes_or_is_rejected_by_name_on_emulator(emulator):
    def is_selected(case):
        element_count = sum(x.size for x in case.inputs)
        return element_count <= MAX_EMULATED_ELEMENTS and case.name != HALF_ATTENTION_CASE

    check_all_cases(emulator, is_selected)


@pytest.mark.full
def test_half_attention_on_emulator_is_as_accurate_as_expected_output(emulator):
    """The case's tolerance is less than the sum of two correct float16 results' rounding errors."""
    pytest.importorskip("onnxruntime", reason="ONNX Runtime is not installed")
    (case,) = (case for case in node_cases.load_cases()[0] if case.name == HALF_ATTENTION_CASE)
    q, k, v = map(np.float64, case.inputs)
    weights = np.tril(np.exp(q @ k.mT / np.sqrt(q.shape[-1])))
    exact = weights / weights.sum(-1, keepdims=True) @ v
    actual = emulator.load_onnx(case.model)(*case.inputs)
    assert np.abs(actual / exact - 1).max() <= np.abs(case.outputs[0] / exact - 1).max()


def make_typed_variants(case):
    """Yields the one-node `case` in each of its operator's types, with dynamic shapes."""
    model = onnx.load_from_string(case.model)
    (node,) = model.graph.node
    schema = onnx.defs.get_schema(node.op_type, model.opset_import[0].version)
    formals = itertools.chain(schema.inputs, itertools.repeat(schema.inputs[-1]))
    parameters = [
        formal.type_str for name, formal in zip(node.input, formals, strict=False) if name
    ]
    for constraint, type_name in itertools.product(
        schema.type_constraints, node_cases.TYPE_NAMES.split()
    ):
        if f"tensor({type_name.lower()})" not in constraint.allowed_type_strs:
            continue
        model, inputs = onnx.load_from_string(case.model), list(case.inputs)
        code = onnx.TensorProto.DataType.Value(type_name)
        for index, port in enumerate(model.graph.input):
            if parameters[index] == constraint.type_param_str:
                port.type.tensor_type.elem_type = code
                inputs[index] = inputs[index].astype(onnx.helper.tensor_dtype_to_np_dtype(code))
            for size in port.type.tensor_type.shape.dim:
                size.dim_param = "n"
        for port in model.graph.output:
            port.ClearField("type")
        yield case._replace(
            name=f"{case.name}, {constraint.type_param_str}={type_name}",
            model=model.SerializeToString(),
            inputs=inputs,
        )


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_unsupported_types_are_rejected_at_load(local_client):
    pytest.importorskip("onnxruntime", reason="ONNX Runtime is not installed")
    cases, baseline = node_cases.load_cases()
    # The valid input types of BitCast depend on its attribute.
    operators = set(onnx_operator_table.list_operators()) - {"BitCast", "Constant"}
    variants = []
    for case in cases:
        first, *rest = onnx.load_from_string(case.model).graph.node
        if case.name in baseline and not rest and first.op_type in operators:
            operators.remove(first.op_type)
            variants += make_typed_variants(case)
    assert len(variants) > 500
    assert not run_cases(local_client, variants)["failed"]


def test_manual_lists_every_operator():
    """tests/support/onnx_operator_table.py updates the manual."""
    assert onnx_operator_table.format_table() + "\n" in onnx_operator_table.MANUAL.read_text()
