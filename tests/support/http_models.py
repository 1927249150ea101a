"""Builds small named graphs over the raw protocol, for the tests of the HTTP endpoint."""

import contextlib

from http_client import DTYPES
from raw_client import RawClient, make_inline_operand

PROTOCOL_DTYPES = {
    datatype: "DTYPE_" + datatype.replace("FP", "F").replace("INT", "I").replace("UI", "U")
    for datatype in DTYPES
}


def publish_graph(daemon, name, nodes, outputs, token=None):
    """Names a graph, whose `outputs` map names to node indices, and returns its version."""
    graph = {"nodes": nodes, "outputs": outputs.values(), "output_names": outputs.keys()}
    with contextlib.closing(
        RawClient(daemon, token=daemon.token if token is None else token)
    ) as client:
        info = client.call(create_graph=graph).graph
        client.call(publish={"tensor": info.graph, "name": name})
    return info.version


def publish_identity(daemon, name, datatypes):
    """Publishes a model that copies each vector `x_DATATYPE` to `y_DATATYPE`."""
    nodes, outputs = [], {}
    for datatype in datatypes:
        port = {"dtype": PROTOCOL_DTYPES[datatype], "shape": [-1]}
        nodes.append({"kind": "NODE_INPUT", "name": f"x_{datatype}", **port})
        nodes.append({"kind": "NODE_OUTPUT", "inputs": [len(nodes) - 1], **port})
        outputs[f"y_{datatype}"] = len(nodes) - 1
    return publish_graph(daemon, name, nodes, outputs)


def publish_affine(daemon, name="affine", constant=2, **options):
    """Publishes a model with the input `x`, of shape [N, 3], and the outputs `product` and `sum`
    of that and `constant`."""
    nodes = [
        {"kind": "NODE_INPUT", "name": "x", "shape": [-1, 3]},
        {"kind": "NODE_CONSTANT", "constant": make_inline_operand([constant])},
        {"kind": "NODE_MULTIPLY", "inputs": [0, 1]},
        {"kind": "NODE_ADD", "inputs": [0, 1]},
        {"kind": "NODE_OUTPUT", "inputs": [2], "shape": [-1, 3]},
        {"kind": "NODE_OUTPUT", "inputs": [3], "shape": [-1, 3]},
    ]
    return publish_graph(daemon, name, nodes, {"product": 4, "sum": 5}, **options)


def publish_matrix_power(daemon, name="power", matmul_count=100):
    """Publishes a model that raises x times its transpose to a power. `x` has the shape [N, 1],
    and with N = 3072 a run outlasts any test."""
    nodes = [
        {"kind": "NODE_INPUT", "name": "x", "shape": [-1, 1]},
        {"kind": "NODE_TRANSPOSE", "inputs": [0]},
        {"kind": "NODE_MATMUL", "inputs": [0, 1]},
    ]
    nodes += [{"kind": "NODE_MATMUL", "inputs": [2 + i, 2]} for i in range(matmul_count)]
    return publish_graph(daemon, name, nodes, {"y": len(nodes) - 1})
