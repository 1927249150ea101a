"""Futures of submitted jobs, which work with both asyncio and concurrent.futures."""

from __future__ import annotations

import concurrent.futures
import contextlib
import logging
import os
import select
import sys
import threading
import weakref
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

from convd import _native
from convd._types import Error, Report

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

# Event loops and the polling thread poll one descriptor, so any of them may complete any future.
# The lock protects these variables and each future's callbacks. A finalizer may need it too.
_lock = threading.RLock()
_polling_loops: weakref.WeakSet[AbstractEventLoop] = weakref.WeakSet()
_polling_thread: threading.Thread | None = None
_watched_by_id: weakref.WeakValueDictionary[int, Future] = weakref.WeakValueDictionary()
# Keeps alive the futures that have callbacks, because dropping one would cancel its job.
_with_callbacks: set[Future] = set()


def _reset_after_fork() -> None:
    global _lock, _polling_thread
    _lock, _polling_thread = threading.RLock(), None
    for future in list(_watched_by_id.values()):
        future._callbacks.clear()
    _polling_loops.clear()
    _with_callbacks.clear()


os.register_at_fork(after_in_child=_reset_after_fork)


def _get_running_loop() -> AbstractEventLoop | None:
    asyncio = sys.modules.get("asyncio")
    with contextlib.suppress(RuntimeError):
        return asyncio.get_running_loop() if asyncio else None
    return None


def _complete_futures() -> None:
    while future_id := _native.Future.pop_completion():
        with _lock:
            future = _watched_by_id.get(future_id)
        # The completion can belong to an earlier future with the same id.
        if future and future.done():
            future._complete()


def _poll_completions(descriptor: int) -> None:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    while poller.poll():
        _complete_futures()


def _start_polling(loop: AbstractEventLoop | None) -> None:
    """Polls for completions in `loop`, or on a thread if that is None."""
    global _polling_thread
    with _lock:
        if loop and loop not in _polling_loops:
            loop.add_reader(_native.Future.get_completion_fd(), _complete_futures)
            _polling_loops.add(loop)
        elif not loop and not _polling_thread:
            descriptor = _native.Future.get_completion_fd()
            thread = threading.Thread(
                target=_poll_completions, args=[descriptor], name="convd-futures", daemon=True
            )
            thread.start()
            _polling_thread = thread


class WaitTimeoutError(Error, concurrent.futures.TimeoutError):
    """The error with the code "timeout" from waiting for a future."""


class Future(concurrent.futures.Future[Any]):
    """A submitted job. Dropping it cancels the job, unless it has an `out` or a callback."""

    def __init__(self, future: _native.Future) -> None:
        super().__init__()
        self._future = future
        self._callbacks: list[tuple[Callable[[Future], object], AbstractEventLoop | None]] = []
        self._is_completed = False  # the state of the base class is final

    # concurrent.futures.wait() and as_completed() bypass the methods: they acquire this condition
    # and read the state of the base class. Only then does that state need to follow the job.
    @property
    def _condition(self) -> threading.Condition:
        self._watch(None)
        return self._base_condition

    @_condition.setter
    def _condition(self, condition: threading.Condition) -> None:
        self._base_condition = condition

    def _watch(self, loop: AbstractEventLoop | None) -> None:
        """Arranges for _complete to run when the job ends, or runs it now."""
        if self._is_completed:
            return
        with _lock:
            _watched_by_id[id(self)] = self
        if self._future.watch(id(self)):
            _start_polling(loop)
        else:
            self._complete()

    def _get_final_error(self) -> Exception | None:
        """Returns the error of the job, which has ended."""
        try:
            self._future.wait(0)
        except Exception as error:
            return error.with_traceback(None)  # The traceback would refer to this future.
        return None

    def _complete(self) -> None:
        error = self._get_final_error()
        with self._base_condition:
            if self._is_completed:
                return
            with _lock:
                self._is_completed = True
                callbacks, self._callbacks = self._callbacks, []
                _with_callbacks.discard(self)
            if error:
                self.set_exception(error)
            else:
                self.set_result(self.result())
        for callback, loop in callbacks:
            self._run_callback(callback, loop)

    def _run_callback(
        self, callback: Callable[[Future], object], loop: AbstractEventLoop | None
    ) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            if loop is not None:
                is_running_here = loop is _get_running_loop()
                (loop.call_soon if is_running_here else loop.call_soon_threadsafe)(callback, self)
                return
        try:
            callback(self)
        except Exception:
            logging.getLogger("convd").exception("a future's callback raised an exception")

    def _wait(self, timeout: float | None) -> tuple[Any, Report]:
        try:
            return self._future.wait(timeout)
        except Error as error:
            if error.code == "timeout":
                raise WaitTimeoutError(*error.args) from None
            raise

    def result(self, timeout: float | None = None) -> Any:
        """Waits up to `timeout` seconds and returns the result. A timeout does not stop the job."""
        return self._wait(timeout)[0]

    def report(self, timeout: float | None = None) -> Report:
        """Waits like `result`, and returns the job's plan, device and timings."""
        return self._wait(timeout)[1]

    def exception(self, timeout: float | None = None) -> Exception | None:
        """Waits like `result`, and returns the job's error, or None if it succeeded."""
        try:
            self._wait(timeout)
        except WaitTimeoutError:
            if not self.done():
                raise
        except Error:
            pass
        return self._get_final_error()

    def done(self) -> bool:
        """Returns whether the job has ended, with success or an error."""
        return self._future.done()

    def running(self) -> bool:
        return not self.done()

    def cancel(self) -> bool:
        """Requests cancellation. The job fails with the code "cancelled", unless it ended first.

        Returns False if it had ended in another way before this call.
        """
        if self.done():
            return self.cancelled()
        self._future.cancel()
        return True

    def cancelled(self) -> bool:
        """Returns whether the job has ended with the code "cancelled"."""
        return self.done() and getattr(self.exception(), "code", None) == "cancelled"

    def fileno(self) -> int:
        """Returns a descriptor that becomes readable when the job ends. `await` needs none."""
        return self._future.fileno()

    def add_done_callback(self, fn: Callable[[Future], object]) -> None:
        """Calls `fn(self)` once the job has ended: in the caller's event loop, if it has one."""
        loop = _get_running_loop()
        with _lock:
            is_pending = not self._is_completed
            if is_pending:
                self._callbacks.append((fn, loop))
                _with_callbacks.add(self)
        if is_pending:
            self._watch(loop)
        else:
            self._run_callback(fn, loop)

    def remove_done_callback(self, fn: Callable[[Future], object]) -> int:
        """Removes `fn` from the callbacks, and returns how often it was among them."""
        with _lock:
            callback_count = len(self._callbacks)
            self._callbacks = [entry for entry in self._callbacks if entry[0] != fn]
            if not self._callbacks:
                _with_callbacks.discard(self)
            return callback_count - len(self._callbacks)

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        if not self.done():
            completion_event = asyncio.Event()
            loop = asyncio.get_running_loop()

            def wake_waiter(_: Future) -> None:
                if not loop.is_closed():
                    completion_event.set()

            self.add_done_callback(wake_waiter)
            try:
                yield from completion_event.wait().__await__()
            finally:
                self.remove_done_callback(wake_waiter)
        return self.result()

    def __repr__(self) -> str:
        return f"<convd.Future {'done' if self.done() else 'running'}>"
