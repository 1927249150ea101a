"""Settings, timers and PyTorch's CUDA graph capture, for the sections of the GPU report."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

TIMEOUT_SECONDS = 240
ROUND_COUNT = 3
# Returns its own duration in seconds.
Timer = Callable[[], float]


@dataclass
class Settings:
    device: str
    is_smoke_test: bool

    @property
    def torch_device(self) -> torch.device:
        """PyTorch calls AMD's GPUs "cuda" too. The emulator is compared with the CPU."""
        family, _, index = self.device.partition(":")
        return torch.device("cpu") if family == "emulator" else torch.device("cuda", int(index))


def set_up_torch(tf32: bool = False) -> None:
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cuda.matmul.allow_tf32 = False


def time_call(call: Callable[[], object]) -> Timer:
    def measure() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return measure


def measure_interleaved(timers: Sequence[Timer], seconds: float) -> list[float]:
    """Returns each timer's median, from rounds that give each about `seconds` in all."""
    samples: list[list[float]] = [[] for _ in timers]
    for _ in range(ROUND_COUNT):
        for timer, times in zip(timers, samples, strict=True):
            deadline = time.perf_counter() + seconds / ROUND_COUNT
            times.append(timer())
            while time.perf_counter() < deadline:
                times.append(timer())
    return [statistics.median(times) for times in samples]


def format_verdict(ratio: float, target: float, is_maximum: bool = False) -> str:
    is_met = ratio <= target if is_maximum else ratio >= target
    return f"{ratio:.2f}x, against a target of {target}x: {'met' if is_met else 'missed'}"


class CapturedFunction:
    """A function of one tensor as a CUDA graph, with pinned host buffers for input and output."""

    def __init__(
        self,
        function: Callable[[torch.Tensor], torch.Tensor],
        x: torch.Tensor,
        device: torch.device,
    ) -> None:
        self.function, self.x, self.graph = function, x.to(device), None
        self.y = function(self.x)
        if device.type == "cuda":
            self.graph = torch.cuda.CUDAGraph()
            # torch.cuda.graph would also collect garbage, which takes longer than most layers.
            torch.cuda.synchronize(device)
            with torch.cuda.stream(torch.cuda.Stream(device)):
                function(self.x)
                self.graph.capture_begin()
                self.y = function(self.x)
                self.graph.capture_end()
            torch.cuda.synchronize(device)
            self.events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        is_pinned = device.type == "cuda"
        self.host_x = torch.empty_like(x, pin_memory=is_pinned).copy_(x)
        self.host_y = torch.empty_like(self.y, device="cpu", pin_memory=is_pinned)

    def run_from_host(self) -> torch.Tensor:
        if not self.graph:
            return self.function(self.host_x)
        self.x.copy_(self.host_x, non_blocking=True)
        self.graph.replay()
        return self.host_y.copy_(self.y)

    def time_kernels(self) -> float:
        if not self.graph:
            return time_call(self.run_from_host)()
        self.events[0].record()
        self.graph.replay()
        self.events[1].record()
        self.events[1].synchronize()
        return self.events[0].elapsed_time(self.events[1]) / 1e3
