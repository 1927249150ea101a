"""Node order, functions, branches, old attribute forms and typed ports in ONNX models."""

import random

import convd
import numpy as np
import pytest
from onnx_builder import (
    assert_close,
    evaluate_model,
    make_classifier,
    make_model,
    make_node,
    make_random_array,
    onnx,
    save_model,
)

helper = onnx.helper
OPSETS = [helper.make_opsetid("", 20), helper.make_opsetid("local", 1)]


@pytest.fixture
def load_model(local_client, tmp_path):
    return lambda model: local_client.load_onnx(save_model(model, tmp_path / "model.onnx"))


def make_function(name, inputs, nodes, **options):
    return helper.make_function("local", name, inputs, ["out"], nodes, OPSETS, **options)


def make_call(name, inputs, output, **attributes):
    return make_node(name, inputs, [output], domain="local", **attributes)


def make_model_with_functions(nodes, functions):
    model = make_model(nodes, {"x": [None]})
    model.functions.extend(functions)
    return model


def refer_to_attribute(node, name, reference):
    node.attribute.add(name=name, ref_attr_name=reference, type=onnx.AttributeProto.FLOAT)
    return node


def make_if(condition, output, then_nodes, else_nodes):
    """Each branch returns the output of its last node."""
    branches = {
        name: helper.make_graph(nodes, name, [], [onnx.ValueInfoProto(name=nodes[-1].output[0])])
        for name, nodes in (("then_branch", then_nodes), ("else_branch", else_nodes))
    }
    return make_node("If", [condition], [output], **branches)


@pytest.mark.parametrize("seed", range(3))
def test_nodes_may_be_unsorted(load_model, seed):
    model, x = make_classifier(), make_random_array(2, 3, 5, 5)
    nodes = random.Random(seed).sample(list(model.graph.node), len(model.graph.node))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    assert_close(load_model(model)(x), *evaluate_model(make_classifier(), x))


def test_long_reversed_chain_shares_its_constants(load_model):
    nodes = []
    for i in reversed(range(20_000)):
        nodes += [make_node("Unsqueeze" if i % 2 else "Squeeze", [f"v{i}", f"a{i}"], [f"v{i + 1}"])]
        nodes[-1].name = f"/encoder/layers.{i}" + "/block" * 30
        nodes += [make_node("Constant", [], [f"a{i}"], value_ints=[0])]
    x = make_random_array(1, 3)
    np.testing.assert_array_equal(load_model(make_model(nodes, {"v0": [1, 3]}, ["v20000"]))(x), x)


def test_functions_are_inlined_with_their_attributes(load_model):
    leaky = refer_to_attribute(make_node("LeakyRelu", ["x"], ["a"]), "alpha", "slope")
    inner = make_function(
        "Inner",
        ["x", "limit"],
        [leaky, make_node("Clip", ["a", "", "limit"], ["out"])],
        attribute_protos=[helper.make_attribute("slope", 0.5)],
    )
    call = refer_to_attribute(make_call("Inner", ["x"], "out"), "slope", "factor")
    nodes = [
        make_call("Outer", ["x"], "a", factor=0.25),
        make_call("Outer", ["a"], "b"),
        make_node("Constant", [], ["three"], value_float=3.0),
        make_call("Inner", ["b", "three"], "y", slope=3.0),
    ]
    model = make_model_with_functions(nodes, [make_function("Outer", ["x"], [call]), inner])
    assert load_model(model)(np.float32([-8, 2, 5])).tolist() == [-3, 2, 3]


def test_function_overloads_are_distinct(load_model):
    functions = [
        make_function("F", ["x"], [make_node(name, ["x", "x"], ["out"])], overload=name)
        for name in ("Add", "Mul")
    ]
    nodes = [make_call("F", ["x"], "a", overload="Add"), make_call("F", ["a"], "y", overload="Mul")]
    assert load_model(make_model_with_functions(nodes, functions))(np.float32([3])) == 36


def test_recursive_function_is_rejected(load_model):
    function = make_function("F", ["x"], [make_call("F", ["x"], "out")])
    with pytest.raises(convd.Error, match="recursive or nested more than 64 deep"):
        load_model(make_model_with_functions([make_call("F", ["x"], "y")], [function]))


@pytest.mark.parametrize(
    ("leaf", "message"), [("Relu", "more than 32768 nodes"), ("Identity", "far more memory")]
)
def test_exponential_function_expansion_is_rejected(load_model, leaf, message):
    functions = [make_function("F0", ["x"], [make_node(leaf, ["x"], ["out"])])]
    for i in range(40):
        calls = [make_call(f"F{i}", ["x"], "a"), make_call(f"F{i}", ["a"], "out")]
        functions += [make_function(f"F{i + 1}", ["x"], calls)]
    with pytest.raises(convd.Error, match=message):
        load_model(make_model_with_functions([make_call("F40", ["x"], "y")], functions))


def test_branch_follows_input_shape_and_reads_later_values(load_model):
    nodes = [
        make_node("Size", ["x"], ["size"]),
        make_node("Equal", ["size", "one"], ["is_scalar"]),
        make_if(
            "is_scalar",
            "y",
            [make_node("Reshape", ["x", "empty"], ["r"])],
            [make_node("Add", ["x", "later"], ["r"])],
        ),
        make_node("Mul", ["x", "x"], ["later"]),
    ]
    model = load_model(
        make_model(nodes, {"x": [None]}, constants={"one": 1, "empty": np.int64([])})
    )
    assert model(np.float32([3])).tolist() == 3
    assert model(np.float32([3, 4])).tolist() == [12, 20]


def test_constant_condition_skips_unsupported_branch(load_model):
    nodes = [
        make_if("no", "y", [make_node("Det", ["x"], ["r"])], [make_node("Relu", ["x"], ["r"])])
    ]
    assert load_model(make_model(nodes, {"x": [1]}, constants={"no": False}))(np.float32([-1])) == 0


def encode_field(number, payload):
    """Returns a length-delimited protobuf field. Python's protobuf limits the nesting depth."""
    size = len(payload)
    return bytes([number << 3 | 2, size & 127 | 128, size >> 7 & 127 | 128, size >> 14]) + payload


def test_deeply_nested_branches_are_rejected(local_client, tmp_path):
    model = make_model([], {"x": [1]}, constants={"yes": True})
    ports, graph = model.graph.SerializeToString(), b""
    output = onnx.GraphProto(output=model.graph.output).SerializeToString()
    attribute = onnx.AttributeProto(name="then_branch", type="GRAPH").SerializeToString()
    for _ in range(2000):
        branch = encode_field(5, attribute + encode_field(6, graph + output))
        graph = encode_field(1, make_node("If", ["yes"], ["y"]).SerializeToString() + branch)
    model.ClearField("graph")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString() + encode_field(7, graph + ports))
    with pytest.raises(convd.Error, match="nested more than 64 deep"):
        local_client.load_onnx(tmp_path / "m.onnx")


X = make_random_array(1, 2, 4, 6)


@pytest.mark.parametrize(
    ("operator", "attributes", "expected"),
    [
        ("Clip", {"min": -0.5, "max": 0.25}, X.clip(-0.5, 0.25)),
        ("Clip", {"max": 0.25}, X.clip(max=0.25)),
        (
            "Pad",
            {"pads": [0, 0, 1, 0, 0, 0, 0, 2], "value": 3.0},
            np.pad(X, [(0, 0), (0, 0), (1, 0), (0, 2)], constant_values=3),
        ),
        ("Slice", {"starts": [1, 0], "ends": [9, -1], "axes": [3, 2]}, X[:, :, :-1, 1:]),
        ("Upsample", {"scales": [1.0, 1.0, 2.0, 3.0]}, X.repeat(2, 2).repeat(3, 3)),
        ("TopK", {"k": 2}, -np.sort(-X)[..., :2]),
        ("Dropout", {"ratio": 0.5}, X),
        ("Squeeze", {"axes": [0]}, X[0]),
        ("Unsqueeze", {"axes": [1]}, X[:, None]),
        ("ReduceMean", {"axes": [2], "keepdims": 0}, X.mean(2)),
    ],
)
def test_attributes_of_opset_7(load_model, operator, attributes, expected):
    outputs = ["y", "unused"] if operator in ("TopK", "Dropout") else ["y"]
    model = make_model([make_node(operator, ["x"], outputs, **attributes)], {"x": X.shape}, opset=7)
    assert_close(load_model(model)(X), expected)


def test_nearest_resize_of_opset_10_rounds_up_only_when_shrinking(load_model):
    nodes = [make_node("Resize", ["x", "scales"], ["y"])]
    model = make_model(
        nodes, {"x": X.shape}, constants={"scales": np.float32([1, 1, 1.5, 0.6])}, opset=10
    )
    assert_close(load_model(model)(X), X[:, :, [0, 0, 1, 2, 2, 3]][..., [0, 2, 4]])


@pytest.mark.parametrize("is_raw", [False, True])
@pytest.mark.parametrize(
    "type_name",
    ["FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE", "INT8", "UINT8", "INT16", "INT32", "INT64", "BOOL"],
)
def test_constants_and_ports_keep_their_type(load_model, type_name, is_raw):
    code = onnx.TensorProto.DataType.Value(type_name)
    values = np.arange(-50, 50).astype(helper.tensor_dtype_to_np_dtype(code))
    model = make_model([make_node("Concat", ["x", "c"], ["y"], axis=0)], {"x": ["N"]})
    model.graph.input[0].type.tensor_type.elem_type = code
    data = values.tobytes() if is_raw else values
    model.graph.initializer.append(helper.make_tensor("c", code, [100], data, is_raw))
    y = load_model(model)(values[:3])
    assert y.dtype == values.dtype and y.tobytes() == values[:3].tobytes() + values.tobytes()
