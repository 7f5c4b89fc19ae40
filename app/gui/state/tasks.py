"""Background work whose results are delivered on the GUI thread: one-off tasks and an on-demand cache."""

import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module

from PySide6.QtCore import QObject, Qt, Signal

from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Cancelled, Progress


def describe_error(error: BaseException) -> str:
    """Return a message for the user. Any error but `UserError` also prints its traceback to stderr."""
    if isinstance(error, UserError):
        return str(error)
    traceback.print_exception(error)
    return f"Unexpected {type(error).__name__}: {error}"


@dataclass(eq=False)
class Task:
    stage: str
    progress: float = 0.0
    cancelled: bool = False
    confirm_on_quit: bool = False  # set for imports and exports, whose result the user would lose
    thread: threading.Thread = field(init=False)


class TaskRunner(QObject):
    changed = Signal()
    failed = Signal(str)
    _posted = Signal(object)

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.running: list[Task] = []
        self._is_closed = False
        self._imported_modules: set[str] = set()
        self._posted.connect(self._on_call_posted, Qt.ConnectionType.QueuedConnection)

    def enqueue_call(self, callback: Callable[[], object]) -> None:
        """Queue `callback` to run on the GUI thread. This is safe to call from any thread."""
        if not self._is_closed:
            self._posted.emit(callback)

    def _on_call_posted(self, callback: Callable[[], object]) -> None:
        if not self._is_closed:
            callback()

    def start_task[Result](
        self, stage: str, function: Callable[[Progress], Result], on_result: Callable[[Result], object]
    ) -> Task:
        """Run `function` on a thread, then `on_result` on the GUI thread unless it was cancelled."""
        task = Task(stage)

        def report_progress(stage: str, fraction: float) -> None:
            if task.cancelled:
                raise Cancelled
            if (stage, round(fraction, 2)) != (task.stage, task.progress):
                task.stage = stage
                task.progress = round(fraction, 2)
                self.enqueue_call(self.changed.emit)

        def run_task() -> None:
            on_finished: Callable[[], object]
            try:
                on_finished = partial(on_result, function(report_progress))
            except Cancelled:
                on_finished = self.changed.emit
            except Exception as error:
                on_finished = partial(self.failed.emit, describe_error(error))
            self.enqueue_call(partial(self._on_task_finished, task, on_finished))

        task.thread = threading.Thread(target=run_task, name=stage)
        self.running.append(task)
        task.thread.start()
        self.changed.emit()
        return task

    def ensure_imported(self, module: str, on_imported: Callable[[], object]) -> bool:
        """Return whether `module` is imported. If not, import it on a thread and call `on_imported`."""
        if module in self._imported_modules:
            return True

        def on_finished(_: object) -> None:
            self._imported_modules.add(module)
            on_imported()

        self.start_task("Loading", lambda _: import_module(module), on_finished)
        return False

    def cancel_all(self) -> None:
        for task in self.running:
            task.cancelled = True

    def stop_tasks(self) -> None:
        self._is_closed = True
        self.cancel_all()
        for task in self.running:
            task.thread.join()

    def _on_task_finished(self, task: Task, on_finished: Callable[[], object]) -> None:
        self.running.remove(task)
        if not task.cancelled:
            on_finished()
        self.changed.emit()


class AsyncCache[Result]:
    """An LRU cache whose values are computed on one background thread."""

    def __init__(self, tasks: TaskRunner, name: str, max_size: int, on_loaded: Callable[[], object]) -> None:
        self._tasks = tasks
        self._max_size = max_size
        self._on_loaded = on_loaded
        self._executor = ThreadPoolExecutor(1, name)
        self._is_closed = False
        self._futures: OrderedDict[Hashable, Future[Result | str]] = OrderedDict()

    @property
    def is_idle(self) -> bool:
        return all(future.done() for future in self._futures.values())

    def get_result(self, key: Hashable) -> Result | str | None:
        """Return the result for `key`, its error message, or None if it is not ready."""
        future = self._futures.get(key)
        return future.result() if future and future.done() else None

    def request_results(self, requests: Mapping[Hashable, Callable[[], Result]]) -> None:
        """Compute the uncached `requests` in order, and cancel all other queued work."""
        for key in [key for key, future in self._futures.items() if key not in requests and future.cancel()]:
            del self._futures[key]
        for key, compute in () if self._is_closed else requests.items():
            if key not in self._futures:
                self._futures[key] = future = self._executor.submit(_call_or_describe_error, compute)
                future.add_done_callback(
                    lambda completed: (
                        None if completed.cancelled() else self._tasks.enqueue_call(self._on_loaded)
                    )
                )
            self._futures.move_to_end(key)
        while len(self._futures) > max(self._max_size, len(requests)):
            self._futures.popitem(last=False)

    def clear_results(self) -> None:
        self.request_results({})
        self._futures.clear()

    def stop_worker(self) -> None:
        self._is_closed = True
        self.clear_results()
        self._executor.shutdown(cancel_futures=True)


def _call_or_describe_error[Result](compute: Callable[[], Result]) -> Result | str:
    try:
        return compute()
    except Exception as error:
        return describe_error(error)
