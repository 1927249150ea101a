"""Whole networks that the daemon holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import numpy as np

from convd import _native
from convd._future import Future
from convd._types import Error, Operand, Options, get_numpy_dtype

if TYPE_CHECKING:
    from typing_extensions import Unpack

PORTS, LAYERS, TIMED_LAYERS = range(3)


class _PortFields(NamedTuple):
    name: str
    shape: tuple[int, ...]


class Port(_PortFields):
    """A model's input or output, with -1 for each size that may change.

    It unpacks as (name, shape). `axis_names` has "" for an axis without a name, and `dtype`
    is None for an output whose type the graph does not declare.
    """

    dtype: np.dtype[Any] | None
    axis_names: tuple[str, ...]


def make_port(name: str, shape: tuple[int, ...], dtype_code: int, axis_names: list[str]) -> Port:
    port = Port(name, shape)
    port.dtype = get_numpy_dtype(dtype_code) if dtype_code else None
    port.axis_names = tuple(axis_names)
    return port


class Layer(TypedDict):
    """One step of a run, after fusion."""

    name: str
    operation: str
    plan: str
    shape: tuple[int, ...]
    multiply_adds: float
    estimated_ns: float
    measured_ns: float


def unpack_outputs(outputs: tuple[Any, ...]) -> Any:
    return outputs[0] if len(outputs) == 1 else outputs


class ModelFuture(Future):
    """A submitted run of a model."""

    def result(self, timeout: float | None = None) -> Any:
        return unpack_outputs(super().result(timeout))


class Signature(NamedTuple):
    """The inputs and outputs of one version of a model."""

    version: str
    inputs: list[Port]
    outputs: list[str]
    output_ports: list[Port]


def make_job(
    model: _native.Model,
    options: Mapping[str, Any],
    inputs: tuple[Operand, ...] = (),
    outputs: tuple[Any, ...] = (None,),
    input_names: tuple[str, ...] | None = None,
) -> tuple[Any, ...]:
    """Returns the argument of the native calls. `outputs` has None for each one to allocate."""
    job = 0, None, None, None, None, {**options, "model": model, "out": None}
    return job, input_names, inputs, outputs


def list_outputs(signature: Signature, options: Options) -> tuple[Any, ...]:
    """Returns the outputs of a positional call, which `out` and `resident` make a single array."""
    out = options.get("out")
    is_single = out is not None or options.get("resident")
    return (out,) if is_single else (None,) * len(signature.outputs)


def fetch_signature(model: _native.Model, version: str) -> Signature:
    inputs, outputs, _ = _native.describe_model(PORTS, make_job(model, {}))
    input_ports, output_ports = (
        [make_port(*port) for port in ports] for ports in (inputs, outputs)
    )
    return Signature(version, input_ports, [port.name for port in output_ports], output_ports)


class Model:
    """A network in the daemon, until it is freed or garbage-collected.

    `model(x)` returns its output, or a tuple if it has several, and `model.run({"x": x})` a dict.
    It is pinned to its `version`, unless it was opened with `follow=True`: then each run and each
    property looks up the name's newest version.
    """

    def __init__(
        self,
        connection: _native.Connection,
        model: _native.Model,
        name: str | None,
        tenant: str | None = None,
        follows: bool = False,
    ) -> None:
        self._connection = connection
        self._name, self._tenant = name, tenant
        self._model: _native.Model | None = model
        self._follows = follows
        self._signature = fetch_signature(*_native.pin_model(model))

    def _resolve_version(self) -> tuple[_native.Model, Signature]:
        """Returns the pinned model that a run uses now, and its signature."""
        model, signature = self._model, self._signature
        if model is None:
            raise Error("the model was freed", "not_found")
        if self._follows:
            model, version = _native.pin_model(model)
            if version != signature.version:
                self._signature = signature = fetch_signature(model, version)
        return model, signature

    def _get_signature(self) -> Signature:
        return self._resolve_version()[1] if self._model else self._signature

    @property
    def version(self) -> str:
        """A digest of the graph and its weights, in hexadecimal."""
        return self._get_signature().version

    @property
    def inputs(self) -> list[Port]:
        return self._get_signature().inputs

    @property
    def outputs(self) -> list[str]:
        """The outputs' names."""
        return self._get_signature().outputs

    @property
    def output_ports(self) -> list[Port]:
        return self._get_signature().output_ports

    def pin(self) -> Model:
        """Returns a model that stays at the version that this one would run now."""
        return Model(self._connection, self._resolve_version()[0], self._name, self._tenant)

    def __call__(self, *inputs: Operand, **options: Unpack[Options]) -> Any:
        model, signature = self._resolve_version()
        job = make_job(model, options, inputs, list_outputs(signature, options))
        return unpack_outputs(_native.run_model(self._connection, job))

    def run(
        self,
        inputs: Mapping[str, Operand],
        outputs: Mapping[str, Operand] | None = None,
        **options: Unpack[Options],
    ) -> dict[str, Any]:
        """Runs on inputs by name, and returns every output by name.

        `outputs` may give arrays to write some of them into. With `resident`, each is a `Tensor`.
        """
        model, signature = self._resolve_version()
        names, outputs = signature.outputs, outputs or {}
        if options.get("out") is not None:
            raise Error("run() takes outputs by name, in place of out", "invalid_argument")
        if len(set(names)) < len(names):
            raise Error(f"the model's outputs have no distinct names: {names}", "invalid_argument")
        for name in outputs.keys() - names:
            raise Error(f"the model has no output {name!r}; it has {names}", "invalid_argument")
        job = make_job(
            model, options, tuple(inputs.values()), tuple(map(outputs.get, names)), tuple(inputs)
        )
        return dict(zip(names, _native.run_model(self._connection, job), strict=True))

    def submit(self, *inputs: Operand, **options: Unpack[Options]) -> Future:
        """Starts a run, and returns at once."""
        model, signature = self._resolve_version()
        job = make_job(model, options, inputs, list_outputs(signature, options))
        return ModelFuture(_native.submit_model(self._connection, job))

    def explain(
        self, *inputs: Operand, timed: bool = True, **options: Unpack[Options]
    ) -> list[Layer]:
        """Returns the layers of a run on inputs of these shapes."""
        detail = TIMED_LAYERS if timed else LAYERS
        return _native.describe_model(
            detail, make_job(self._resolve_version()[0], options, inputs)
        )[2]

    def free(self) -> None:
        """Releases this client's reference. A name, and submitted runs, keep theirs."""
        self._model = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self._name is None or self._model is None:
            state = "was freed" if self._model is None else "has no name"
            raise TypeError(f"a convd.Model is pickled by name, and this one {state}")
        version = None if self._follows else self._signature.version
        return _restore_model, (self._connection, self._name, self._tenant, version)

    def __repr__(self) -> str:
        version, inputs, outputs, _ = self._signature
        return f"convd.Model(version={version[:12]!r}, inputs={inputs}, outputs={outputs})"


def _restore_model(
    connection: _native.Connection, name: str, tenant: str | None, version: str | None
) -> Model:
    """Opens a pickled model, which follows its name if `version` is None."""
    follows = version is None
    model = Model(
        connection, _native.open_model(connection, name, tenant, follows), name, tenant, follows
    )
    if version is not None and model.version != version:
        raise Error(
            f'version {version[:12]} of model "{name}" was pickled, but the name now has version '
            f"{model.version[:12]}; open it with follow=True to always run the newest",
            "not_found",
        )
    return model
