"""ONNX Runtime's options and module-level functions. docs/sessions.md gives the effect of each."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, NoReturn

from convd._types import Error

CPU_PROVIDER = "CPUExecutionProvider"
GPU_PROVIDERS = {"cuda": "CUDAExecutionProvider", "hip": "ROCMExecutionProvider"}


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def raise_unsupported(feature: str, advice: str) -> NoReturn:
    raise Error(f"convd does not support {feature}; {advice}", "unsupported")


@dataclasses.dataclass(slots=True, eq=False)
class SessionOptions:
    """The options of an InferenceSession. Those that it accepts have no effect on results."""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = dataclasses.field(default_factory=dict, init=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"SessionOptions has no entry with the key {key!r}")
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Has no effect: the daemon compiles the model for each set of input shapes."""

    add_free_dimension_override_by_denotation = add_free_dimension_override_by_name

    def add_initializer(self, *arguments: Any) -> NoReturn:
        raise_unsupported("initializers in SessionOptions", "store them in the model")

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise_unsupported("register_custom_ops_library", "export the model with standard operators")


@dataclasses.dataclass(slots=True, eq=False)
class RunOptions:
    """The options of one run. A run fails if `terminate` is set when it starts."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    terminate: bool = False
    _entries: dict[str, str] = dataclasses.field(default_factory=dict, init=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"RunOptions has no entry with the key {key!r}")
        return self._entries[key]


def check_session_options(options: SessionOptions) -> None:
    if options.enable_profiling:
        raise_unsupported("enable_profiling", "use `convctl trace` or `convctl explain`")
    if options.optimized_model_filepath:
        raise_unsupported("optimized_model_filepath", "it writes no optimized model")


def check_providers(providers: Sequence[Any] | None) -> None:
    for provider in [providers] if isinstance(providers, str) else providers or ():
        name = provider[0] if isinstance(provider, tuple) and provider else provider
        if not isinstance(name, str) or not name.endswith("ExecutionProvider"):
            raise ValueError(
                f"providers has {provider!r}, expected a name such as {CPU_PROVIDER!r} or a "
                "(name, options) tuple"
            )


def get_all_providers() -> list[str]:
    return [*GPU_PROVIDERS.values(), CPU_PROVIDER]


def set_default_logger_severity(level: int) -> None:
    """Has no effect: a session logs nothing."""


def set_default_logger_verbosity(level: int) -> None:
    """Has no effect: a session logs nothing."""


def disable_telemetry_events() -> None:
    """Has no effect: convd has no telemetry."""


def preload_dlls(*arguments: Any, **options: Any) -> None:
    """Has no effect: only the daemon loads GPU libraries."""
