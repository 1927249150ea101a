"""A connection to a daemon."""

from __future__ import annotations

import json
import math
import operator
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from convd import _native
from convd._connection import Connection
from convd._future import Future
from convd._graph import Graph, Node
from convd._model import Model
from convd._onnx_source import Source, normalize_source
from convd._operators import Operators
from convd._types import Array, Operand, Plan, Precision, Tensor, as_dtype


class Client(Operators[Any]):
    """Runs jobs on a daemon, from any thread, and also in the child after a fork.

    An operator returns a NumPy array, its `out`, or a Tensor if resident=True. Through `submit` it
    returns a Future, and through `explain` the candidate plans.
    """

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection.run)
        self._connection = connection
        self.submit: Operators[Future] = Operators(lambda *job: Future(connection.submit(*job)))
        self.explain: Operators[list[Plan]] = Operators(connection.explain)

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Array:
        """Returns an uninitialized array that a local daemon reads and writes in place."""
        sizes = [operator.index(size) for size in np.atleast_1d(shape)]
        element_type = as_dtype(dtype)
        if element_type.hasobject:
            raise TypeError("shared memory cannot hold Python objects")
        return np.ndarray(
            sizes, element_type, self._connection.alloc(math.prod(sizes) * element_type.itemsize)
        )

    def upload(
        self,
        array: Operand,
        name: str | None = None,
        *,
        exclusive: bool = False,
        shared: bool = False,
    ) -> Tensor:
        """Copies `array` into the daemon.

        With a `name`, it outlives this client, and replaces a different tensor of that name unless
        `exclusive` is set. `shared` lets other tenants open it.
        """
        return self._connection.upload(array, name, exclusive, shared)

    def open(self, name: str, tenant: str | None = None) -> Tensor:
        """Opens the tensor `name` of this tenant, or one that `tenant` shared."""
        return self._connection.open(name, tenant)

    def load_onnx(
        self,
        path: Source,
        name: str | None = None,
        precision: Precision | None = None,
        *,
        exclusive: bool = False,
        shared: bool = False,
    ) -> Model:
        """Copies an ONNX model into the daemon. Names work as in `upload`.

        `path` may also be the file's bytes, or an onnx.ModelProto. `precision` lets the daemon
        compute in a narrower type; inputs and outputs keep the file's types.
        """
        source = normalize_source(path)
        model = _native.load_onnx(self._connection, source, precision, name, exclusive, shared)
        return Model(self._connection, model, name)

    def load_torch(
        self,
        module: Any,
        example_inputs: Any,
        name: str | None = None,
        precision: Precision | None = None,
        *,
        exclusive: bool = False,
        shared: bool = False,
    ) -> Model:
        """Exports a PyTorch module in evaluation mode, and loads it as `load_onnx` does.

        `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. The first
        axis of each tensor is dynamic, unless the module requires its size.
        """
        from convd.torch import _export_module

        with tempfile.TemporaryDirectory(prefix="convd-") as directory:
            path = f"{directory}/model.onnx"
            _export_module(module, example_inputs, path)
            return self.load_onnx(path, name, precision, exclusive=exclusive, shared=shared)

    def load_graph(
        self,
        graph: Graph,
        outputs: Node | Sequence[Node],
        name: str | None = None,
        *,
        exclusive: bool = False,
        shared: bool = False,
    ) -> Model:
        """Copies `graph`, with these `outputs`, into the daemon. Names work as in `upload`."""
        nodes, output_indices = graph._encode(outputs)
        model = _native.load_graph(self._connection, nodes, output_indices, name, exclusive, shared)
        return Model(self._connection, model, name)

    def open_model(self, name: str, tenant: str | None = None, *, follow: bool = False) -> Model:
        """Opens the model `name` of this tenant, or one that `tenant` shared.

        The model is pinned to its current version. With `follow`, each run uses the name's newest
        version.
        """
        model = _native.open_model(self._connection, name, tenant, follow)
        return Model(self._connection, model, name, tenant, follow)

    def delete(self, name: str) -> None:
        """Deletes `name`. Clients that hold its tensor or model keep it."""
        self._connection.delete(name)

    def status(self) -> dict[str, Any]:
        """Returns the daemon's state, as `convctl status --json` prints it."""
        status: dict[str, Any] = json.loads(self._connection.status())
        return status

    def list_names(self) -> list[dict[str, Any]]:
        """Returns all named tensors and models. `status()` has only the first 3,000."""
        return list(json.loads(self._connection.list_names()))

    def list_jobs(self) -> list[dict[str, Any]]:
        """Returns all unfinished jobs. `status()` has only the first 1,000."""
        return list(json.loads(self._connection.list_jobs()))

    def close(self) -> None:
        """Disconnects, which frees this client's tensors. Its arrays stay valid."""
        self._connection.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def connect(
    url: str | None = None,
    token: str | None = None,
    timeout: float | None = None,
    *,
    reconnect_timeout: float | None = None,
) -> Client:
    """Connects to a daemon: by default $CONVD_URL, else the user's own, else the system's.

    `token` defaults to $CONVD_TOKEN. `timeout` limits connecting, and each call, in seconds.
    `reconnect_timeout`, by default 3, limits the wait for a broken network link to recover.
    """
    return Client(Connection(url, token, timeout, reconnect_timeout))
