"""ONNX models, convolution and matmul, served by a convd daemon.

outputs = convd.InferenceSession("net.onnx").run(None, {"x": x})

with convd.connect() as c:
    y = c.conv(x, w, padding=1)
"""

from convd._client import Client, connect
from convd._future import Future
from convd._graph import Graph, Node
from convd._io_binding import IOBinding, OrtValue
from convd._model import Layer, Model, Port
from convd._native import VERSION
from convd._onnx_source import ModelMetadata
from convd._session import InferenceSession, NodeArg, get_available_providers, get_device
from convd._session_options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    get_all_providers,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from convd._spawn import PrivateClient, spawn
from convd._types import Error, Options, Plan, Report, Tensor

__all__ = [
    "Client",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "Future",
    "Graph",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "Layer",
    "Model",
    "ModelMetadata",
    "Node",
    "NodeArg",
    "Options",
    "OrtValue",
    "Plan",
    "Port",
    "PrivateClient",
    "Report",
    "RunOptions",
    "SessionOptions",
    "Tensor",
    "connect",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "spawn",
]
__version__ = VERSION
