"""Threads for work that waits on the network, and that the user must be able to walk away from."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from functools import partial
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_WAKE_EVERY_S = 0.2


def first_result(*futures: Future[T]) -> T:
    """A wait without a timeout would sleep through a Ctrl-C that another thread or a library took."""
    while not any(future.done() for future in futures):
        wait(futures, _WAKE_EVERY_S, FIRST_COMPLETED)
    return next(future for future in futures if future.done()).result()


class BackgroundPool(Executor):
    """A thread pool that is never waited for: Python joins a `ThreadPoolExecutor` even at exit."""

    def __init__(self, thread_count: int = 1) -> None:
        self._spare_threads = thread_count
        self._waiting: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._lock = threading.Lock()

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._waiting.append((future, partial(function, *args, **kwargs)))
            if self._spare_threads:
                self._spare_threads -= 1
                threading.Thread(target=self._work, daemon=True).start()
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = True) -> None:
        """Cancel what has not started, and abandon what has."""
        with self._lock:
            for future, _ in self._waiting:
                future.cancel()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._spare_threads += 1
                    return
                future, call = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
