"""A replacement for ONNX Runtime's InferenceSession, whose model the daemon holds."""

from __future__ import annotations

import copy
import dataclasses
import json
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from convd import _native, _on_demand
from convd._connection import Connection
from convd._io_binding import IOBinding, OrtValue, format_tensor_type
from convd._model import Port, fetch_signature, make_job
from convd._onnx_source import ModelMetadata, Source, normalize_source, scan_model
from convd._session_options import (
    CPU_PROVIDER,
    GPU_PROVIDERS,
    RunOptions,
    SessionOptions,
    check_providers,
    check_session_options,
)
from convd._types import Array, Error, Precision

RESTART_TIMEOUT_SECONDS = 30
MAX_BACKOFF_SECONDS = 1
# The errors of a daemon that has stopped or restarted.
RESTART_CODES = ("client_lost", "unavailable", "device_lost")

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class NodeArg:
    """An input or output. A size that may change is its axis's name, or None if it has none."""

    name: str
    type: str
    shape: list[int | str | None]


def _make_node_arg(port: Port) -> NodeArg:
    axes = zip(port.shape, port.axis_names, strict=True)
    shape = [size if size >= 0 else name or None for size, name in axes]
    return NodeArg(port.name, format_tensor_type(port.dtype), shape)


def _retry_across_restart(
    connection: Connection, action: Callable[[], Result], error: Error, waits: bool = True
) -> Result:
    """Repeats `action`, which has raised `error`, while the daemon restarts.

    Unless `waits` is set, fails at once if the daemon is down and cannot be started here.
    """
    deadline, backoff = time.monotonic() + RESTART_TIMEOUT_SECONDS, 0.0
    while error.code in RESTART_CODES and time.monotonic() < deadline:
        time.sleep(backoff)
        backoff = min(2 * backoff + 0.01, MAX_BACKOFF_SECONDS)
        if not (_on_demand.restart_daemon(connection) or waits or error.code == "client_lost"):
            break
        try:
            return action()
        except Error as next_error:
            error = next_error
    raise error


def _call_daemon(connection: Connection, action: Callable[[], Result]) -> Result:
    try:
        return action()
    except Error as error:
        return _retry_across_restart(connection, action, error, waits=False)


def _fetch_providers(connection: Connection) -> list[str]:
    devices = json.loads(_call_daemon(connection, connection.status))["devices"]
    kinds = {device["name"].partition(":")[0] for device in devices}
    return [*(name for kind, name in GPU_PROVIDERS.items() if kind in kinds), CPU_PROVIDER]


def get_available_providers() -> list[str]:
    """Returns the providers that correspond to the devices of the daemon that sessions use."""
    return _fetch_providers(_on_demand.get_connection())


def get_device() -> str:
    """Returns "GPU" if the daemon that sessions use has one, and otherwise "CPU"."""
    return "CPU" if get_available_providers() == [CPU_PROVIDER] else "GPU"


class InferenceSession:
    """Runs an ONNX model as onnxruntime.InferenceSession does, from any thread.

    A tenant's sessions on the same content share one model in the daemon. A session works after a
    fork, after pickling and after a restart of the daemon.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        *,
        precision: Precision | None = None,
        disabled_optimizers: Any = None,
        enable_fallback: Any = None,
    ) -> None:
        options = sess_options or SessionOptions()
        check_session_options(options)
        check_providers(providers)
        source = normalize_source(path_or_bytes)
        if isinstance(source, str):
            source = os.path.join(os.getcwd(), source) if source[:1] != "/" else source
        self.__setstate__((source, precision, options, *scan_model(source, precision)))

    def __getstate__(self) -> tuple[Any, ...]:
        return self._source, self._precision, self._options, self._digest, self._metadata

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._source, self._precision, self._options, self._digest, self._metadata = state
        self._connection = _on_demand.get_connection()
        self._signature = _call_daemon(
            self._connection, lambda: fetch_signature(*_native.pin_model(self._open_model()))
        )
        self._input_dtypes = {port.name: port.dtype for port in self._signature.inputs}
        self._output_indices = {name: i for i, name in enumerate(self._signature.outputs)}
        self._absent_outputs = (None,) * len(self._signature.outputs)

    def _find_model(self, name: str) -> _native.Model | None:
        try:
            return _native.open_transient_model(self._connection, name)
        except Error as error:
            if error.code != "not_found":
                raise
            return None

    def _import_model(self, name: str) -> _native.Model:
        model = _native.load_onnx(
            self._connection, self._source, self._precision, None, False, False
        )
        # Checked after the import, so that other content is never published under this digest.
        is_file = isinstance(self._source, str)
        if is_file and scan_model(self._source, self._precision)[0] != self._digest:
            raise Error(
                f"{self._source} or its external data has changed since the session was created, "
                "and the daemon does not hold the earlier model; create a new session",
                "not_found",
            )
        _native.publish_transient_model(model, name)
        return model

    def _open_model(self) -> _native.Model:
        """Opens the daemon's copy of the model, or else imports it."""
        name = f"session-{self._digest[:32]}"
        if not (model := self._find_model(name)):
            with _on_demand.hold_lock(1 + int(self._digest[:7], 16)):
                model = self._find_model(name) or self._import_model(name)
        self._job = make_job(model, {})[0]
        return model

    def _convert_input(self, name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return np.array(value, self._input_dtypes.get(name))
        return np.asarray(value) if isinstance(value, OrtValue | np.generic) else value

    def _run_model(self, feed: Mapping[str, Any]) -> tuple[Array, ...]:
        inputs = [
            value if type(value) is np.ndarray else self._convert_input(name, value)
            for name, value in feed.items()
        ]
        job = self._job, tuple(feed), tuple(inputs), self._absent_outputs
        return _native.run_model(self._connection, job)

    def _reopen_and_run(self, feed: Mapping[str, Any]) -> tuple[Array, ...]:
        self._open_model()
        return self._run_model(feed)

    def _get_output_indices(self, names: Sequence[str]) -> list[int]:
        try:
            return [self._output_indices[name] for name in names]
        except KeyError as error:
            message = f"the model has no output {error}; it has {self._signature.outputs}"
            raise Error(message, "invalid_argument") from None

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        """Returns the outputs `output_names`, or all if that is None or empty, as new arrays."""
        if run_options and run_options.terminate:
            raise Error("the run was not started, because RunOptions.terminate is set", "cancelled")
        if not input_feed.keys() >= self._input_dtypes.keys():
            missing_names = [name for name in self._input_dtypes if name not in input_feed]
            raise ValueError(f"input_feed lacks {missing_names}; it has {list(input_feed)}")
        if len(input_feed) > len(self._input_dtypes):
            extra_names = [name for name in input_feed if name not in self._input_dtypes]
            message = f"the model has no input {extra_names}; it has {list(self._input_dtypes)}"
            raise Error(message, "invalid_argument")
        indices = self._get_output_indices(output_names) if output_names else None
        try:
            outputs = self._run_model(input_feed)
        except Error as error:
            outputs = _retry_across_restart(
                self._connection, lambda: self._reopen_and_run(input_feed), error
            )
        # libconvd's results are in shared memory, which counts against the tenant's quota.
        return [outputs[index].copy() for index in indices or range(len(outputs))]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on a new thread, which calls `callback(outputs, user_data, error_message)`."""

        def run_and_report(feed: dict[str, Any]) -> None:
            try:
                outputs, message = self.run(output_names, feed, run_options), ""
            except (Error, ValueError) as error:
                outputs, message = [], str(error)
            callback(outputs, user_data, message)

        threading.Thread(target=run_and_report, args=[dict(input_feed)]).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if not iobinding._outputs:
            raise Error("the IOBinding has no output; call bind_output", "invalid_argument")
        iobinding._store_results(self.run(list(iobinding._outputs), iobinding._inputs, run_options))

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_make_node_arg, self._signature.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_make_node_arg, self._signature.output_ports))

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Returns an empty list: every initializer is a constant."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        metadata: ModelMetadata = copy.deepcopy(self._metadata)
        return metadata

    def get_session_options(self) -> SessionOptions:
        options: SessionOptions = self._options
        return options

    def get_providers(self) -> list[str]:
        """Returns the providers that correspond to the daemon's devices."""
        return _fetch_providers(self._connection)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider: {} for provider in self.get_providers()}

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Any = None
    ) -> None:
        """Validates `providers`, and has no other effect: the daemon chooses the device."""
        check_providers(providers)

    def disable_fallback(self) -> None:
        """Has no effect: a session has no fallback provider."""

    enable_fallback = disable_fallback
