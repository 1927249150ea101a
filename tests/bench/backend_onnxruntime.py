"""Benchmark backend for ONNX Runtime's CPU provider, fully optimised, with I/O binding."""

import copy
import functools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from case import DTYPES, Array, Candidate, Case
from onnx import helper, numpy_helper

Level = ort.GraphOptimizationLevel
session_threads = 0
shares_threads = False


def initialize(threads: int) -> str:
    global session_threads
    session_threads = threads
    ort.set_default_logger_severity(4)
    return f"ONNX Runtime {ort.__version__}"


def share_threads() -> None:
    """Enables the global thread pool, because each session's own threads would keep spinning."""
    global shares_threads
    if not shares_threads:
        ort.set_global_thread_pool_sizes(session_threads, 1)
    shares_threads = True


def open_session(model: onnx.ModelProto, level: Any, optimized_path: str = "") -> Any:
    options = ort.SessionOptions()
    options.use_per_session_threads = not shares_threads
    options.intra_op_num_threads = 0 if shares_threads else session_threads
    options.graph_optimization_level = level
    options.optimized_model_filepath = optimized_path
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def make_model(
    nodes: list[Any], inputs: dict[str, Array], constants: list[Any], output: str
) -> onnx.ModelProto:
    input_infos = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in inputs.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(output)]
    graph = helper.make_graph(nodes, "case", input_infos, outputs, constants)
    domains = {"": 17, "com.microsoft": 1, "com.microsoft.nchwc": 1}
    opsets = [helper.make_opsetid(domain, version) for domain, version in domains.items()]
    return helper.make_model(graph, ir_version=8, opset_imports=opsets)


def make_operator_node(case: Case, inputs: list[str], output: str, integer: bool) -> Any:
    if case.op == "matmul":
        return helper.make_node("MatMulInteger" if integer else "MatMul", inputs, [output])
    attributes: dict[str, Any] = {"strides": case.stride, "dilations": case.dilation}
    attributes["group"] = case.groups
    attributes["pads"] = [pair[side] for side in (0, 1) for pair in case.padding]
    # A data gradient is the opposite operator.
    if case.transposed == (case.direction == "data"):
        return helper.make_node(
            "ConvInteger" if integer else "Conv", inputs, [output], **attributes
        )
    attributes["output_padding"] = [
        size - ((input_size - 1) * stride + (taps - 1) * dilation + 1 - sum(pair))
        for size, input_size, taps, stride, dilation, pair in zip(
            case.out_shape[2:],
            case.a.shape[2:],
            case.b.shape[2:],
            case.stride,
            case.dilation,
            case.padding,
            strict=True,
        )
    ]
    return helper.make_node("ConvTranspose", inputs, [output], **attributes)


def make_case_model(case: Case, layout: str, unsigned: bool) -> tuple[Any, dict[str, Array]]:
    inputs, constants, operands = {"a": case.a}, {}, ["a", "b"]
    (constants if case.resident else inputs)["b"] = case.b
    if unsigned:
        # Its int8 kernels are fastest on unsigned activations with a zero point.
        inputs["a"] = case.a.view(np.uint8) ^ np.uint8(128)
        constants["zero"] = np.array(128, np.uint8)
        operands += ["zero"]
    if layout == "nchw":
        nodes = [make_operator_node(case, operands, "y", case.dtype == "i8")]
    else:
        inputs["a"] = np.ascontiguousarray(np.moveaxis(inputs["a"], 1, -1))
        spatial = range(1, case.axis_count + 1)
        nodes = [
            helper.make_node("Transpose", ["a"], ["x"], perm=[0, case.axis_count + 1, *spatial]),
            make_operator_node(case, ["x", *operands[1:]], "z", case.dtype == "i8"),
            helper.make_node("Transpose", ["z"], ["y"], perm=[0, *(i + 1 for i in spatial), 1]),
        ]
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    return make_model(nodes, inputs, initializers, "y"), inputs


def bind_io(session: Any, inputs: dict[str, Array]) -> tuple[Callable[[], None], Array]:
    """Returns a function that runs `session` without allocating or copying, and the output."""
    (out,) = session.run(None, inputs)
    binding, values = session.io_binding(), []
    for name, array in [*inputs.items(), (session.get_outputs()[0].name, out)]:
        # Its own allocator aligns to a cache line, which NumPy's does not.
        value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type)
        value.update_inplace(array)
        (binding.bind_ortvalue_input if name in inputs else binding.bind_ortvalue_output)(
            name, value
        )
        values.append(value)
    binding.values = values
    return functools.partial(session.run_with_iobinding, binding), out


def build_candidate(case: Case, layout: str, unsigned: bool) -> Candidate:
    model, inputs = make_case_model(case, layout, unsigned)
    run, out = bind_io(open_session(model, Level.ORT_ENABLE_ALL), inputs)
    result = np.moveaxis(out, -1, 1) if layout == "nhwc" else out
    return Candidate(layout + ", uint8" * unsigned, run, lambda: result)


def convert_to_2d(case: Case) -> Case:
    """Returns the 1-D `case` as a 2-D case with a height of 1."""
    case_2d = copy.copy(case)
    case_2d.axis_count = 2
    case_2d.a, case_2d.b = case.a[:, :, None], case.b[:, :, None]
    case_2d.out_shape = (*case.out_shape[:2], 1, case.out_shape[2])
    case_2d.stride, case_2d.dilation = [1, *case.stride], [1, *case.dilation]
    case_2d.padding = [[0, 0], *case.padding]
    return case_2d


def build_blocked(case: Case) -> Candidate:
    """Builds the NCHWc convolution without the surrounding reorders, as inside a network."""
    model, inputs = make_case_model(
        convert_to_2d(case) if case.axis_count == 1 else case, "nchw", False
    )
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        open_session(model, Level.ORT_ENABLE_ALL, file.name)
        graph = onnx.load(file.name).graph
    *before, core, after = graph.node
    if after.op_type != "ReorderOutput":
        raise NotImplementedError("no NCHWc kernel")

    def open_node_session(node: Any, array: Array) -> tuple[Any, dict[str, Array]]:
        node_inputs = {node.input[0]: array}
        constants = [constant for constant in graph.initializer if constant.name in node.input]
        node_model = make_model([node], node_inputs, constants, node.output[0])
        return open_session(node_model, Level.ORT_DISABLE_ALL), node_inputs

    blocked = inputs["a"]
    for node in before:
        blocked = bind_io(*open_node_session(node, blocked))[1]
    run, out = bind_io(*open_node_session(core, blocked))
    result = bind_io(*open_node_session(after, out))[1]
    return Candidate("nchwc", run, lambda: result.reshape(case.out_shape))


def list_candidates(case: Case) -> Iterator[Callable[[], Candidate]]:
    if case.direction == "filter" or case.a.dtype == DTYPES["bf16"]:
        return
    if case.cold:
        share_threads()
    layout = "nchw" if case.op == "matmul" else case.layouts[0]
    yield functools.partial(build_candidate, case, layout, False)
    if case.dtype == "i8":
        yield functools.partial(build_candidate, case, layout, True)
    if case.any_layout and case.resident and case.dtype == "f32" and case.op != "matmul":
        yield functools.partial(build_blocked, case)
