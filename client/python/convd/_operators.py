"""The operators, written once for blocking calls, futures and explanations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

from convd import _native
from convd._types import Operand, Options

if TYPE_CHECKING:
    from typing_extensions import Unpack

ResultType = TypeVar("ResultType")


class Operators(Generic[ResultType]):
    def __init__(self, send: Callable[..., ResultType]) -> None:
        self._send = send

    def conv(
        self, x: Operand, w: Operand, bias: Operand | None = None, **options: Unpack[Options]
    ) -> ResultType:
        """Convolves `x` with filters `w`, shaped [OC, IC/groups, ...]."""
        return self._send(_native.CONV, x, w, bias, None, options)

    def conv_backward_data(
        self, dy: Operand, w: Operand, x_shape: Sequence[int], **options: Unpack[Options]
    ) -> ResultType:
        """Computes the gradient of `conv` with respect to its input."""
        return self._send(_native.CONV_BACKWARD_DATA, dy, w, None, x_shape, options)

    def conv_backward_filter(
        self, x: Operand, dy: Operand, w_shape: Sequence[int], **options: Unpack[Options]
    ) -> ResultType:
        """Computes the gradient of `conv` with respect to its filters."""
        return self._send(_native.CONV_BACKWARD_FILTER, x, dy, None, w_shape, options)

    def deconv(
        self, x: Operand, w: Operand, bias: Operand | None = None, **options: Unpack[Options]
    ) -> ResultType:
        """Computes a transposed convolution with filters `w`, shaped [IC, OC/groups, ...]."""
        return self._send(_native.DECONV, x, w, bias, None, options)

    def deconv_backward_data(
        self, dy: Operand, w: Operand, x_shape: Sequence[int], **options: Unpack[Options]
    ) -> ResultType:
        """Computes the gradient of `deconv` with respect to its input."""
        return self._send(_native.DECONV_BACKWARD_DATA, dy, w, None, x_shape, options)

    def deconv_backward_filter(
        self, x: Operand, dy: Operand, w_shape: Sequence[int], **options: Unpack[Options]
    ) -> ResultType:
        """Computes the gradient of `deconv` with respect to its filters."""
        return self._send(_native.DECONV_BACKWARD_FILTER, x, dy, None, w_shape, options)

    def bias_backward(self, dy: Operand, **options: Unpack[Options]) -> ResultType:
        """Computes the gradient of a bias: `dy` summed over all axes but the channels."""
        return self._send(_native.BIAS_BACKWARD, dy, None, None, None, options)

    def matmul(
        self, a: Operand, b: Operand, bias: Operand | None = None, **options: Unpack[Options]
    ) -> ResultType:
        """Computes `a @ b + bias`, with NumPy's broadcasting."""
        return self._send(_native.MATMUL, a, b, bias, None, options)

    def copy(self, x: Operand, **options: Unpack[Options]) -> ResultType:
        """Copies or converts `x`, as `resident`, `out_dtype` and `out_layout` specify."""
        return self._send(_native.COPY, x, None, None, None, options)
