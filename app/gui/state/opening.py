"""The window's root `State`, opening a dataset into it, and restoring the user's position in the dataset."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct, field, structs
from PySide6.QtCore import QObject, QTimer, Signal

from dopplerlens.app.gui.state.evaluation import EvaluationController
from dopplerlens.app.gui.state.failure_cases import FailureCaseController
from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.loader import FrameLocation
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.review_queue import ReviewMode, ReviewQueueController
from dopplerlens.app.gui.state.selection import Selection
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.tasks import Task
from dopplerlens.app.gui.state.verdict_store import VerdictStore
from dopplerlens.core.datasets.bags.discovery import BagSettingsError
from dopplerlens.core.datasets.formats import list_dataset_choices
from dopplerlens.core.datasets.records import SensorFileCount
from dopplerlens.core.failures.records import Choice
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.project import Project, open_project
from dopplerlens.core.projects.directory import AmbiguousProjectError
from dopplerlens.core.review.queue import QueueFilter
from dopplerlens.core.utils.files import compute_digest, expand_user_path, get_data_home
from dopplerlens.core.utils.progress import Progress

if TYPE_CHECKING:
    from dopplerlens.core.datasets.bags.choices import TopicChooser
    from dopplerlens.core.datasets.bags.topics import RecordingTopics

_SAVE_DELAY_MS = 2000
_POLL_INTERVAL_MS = 1000  # for verdicts and label settings that other processes write


class State(QObject):
    """The window's shared state. It opens and closes a project in its five parts, in order.

    Each part depends only on those before it: `Session`, `Options`, `Selection`, `VerdictStore`, `Frames`.
    A view or controller receives the parts that it uses. It reads their attributes, subscribes to their
    signals, and changes them only through their methods.
    """

    def __init__(self) -> None:
        super().__init__()
        self.session = Session(self)
        self.options = Options(self.session)
        self.selection = Selection(self.session, self.options)
        self.verdicts = VerdictStore(self.session, self.options)
        self.frames = Frames(self.session, self.options, self.selection, self.verdicts)
        self._poll_timer = QTimer(self, interval=_POLL_INTERVAL_MS)
        self._poll_timer.timeout.connect(self.verdicts.poll_log)
        self._poll_timer.timeout.connect(self.options.poll_project_settings)
        self._poll_timer.start()

    @property
    def is_idle(self) -> bool:
        """Return whether no frame is loading and no background task is running."""
        return self.frames.is_idle and not self.session.tasks.running

    @property
    def parts(self) -> tuple[Session, Options, Selection, VerdictStore, Frames]:
        return self.session, self.options, self.selection, self.verdicts, self.frames

    def open_project(self, project: Project, start: FrameLocation, target: VelocityFrame) -> None:
        previous = self.session.project
        self.session.set_project(project)
        self.options.open_project(project, previous, target)
        self.frames.open_project(project, start)
        self.session.project_opened.emit()
        self.options.changed.emit()

    def close_project(self) -> None:
        if self.frames.is_open:
            self.session.project_about_to_close.emit()
            self.session.project_closing.emit()
            self.options.close_project()
            self.frames.close_project()

    def close_session(self) -> None:
        self._poll_timer.stop()
        self.close_project()
        self.session.tasks.stop_tasks()
        self.session.preferences.flush_changes()


class _Bookmark(Struct):
    scene: str = ""
    frame_index: int = field(default=0, name="position")
    camera: str = ""
    target: VelocityFrame = "ground"


class DatasetOpener(QObject):
    multiple_datasets_detected = Signal(object)  # an open callback per dataset name
    multiple_projects_detected = Signal(object)  # an open callback per project description
    topics_requested = Signal(object, str, object)  # a `TopicChooser`, the reason, and a reopen callback

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._state = state
        self._preferences = state.session.preferences
        self._task: Task | None = None
        self._path = ""
        state.session.project_closing.connect(self.save_bookmark)

    @property
    def recent_paths(self) -> list[str]:
        return self._preferences.get_value("recent", list[str], [])

    def open_dataset(
        self,
        source: Path | Callable[[Progress], Path],
        project_directory: Path | None = None,
        reviewer: str | None = None,
        *,
        skip_discovery: bool = False,
    ) -> None:
        """Open a dataset in the background. `source` is its path, or a function that creates it.

        Unless `skip_discovery` is set, a directory with several datasets emits `multiple_datasets_detected`.
        """

        def load_project(progress: Progress) -> Callable[[], None]:
            path = expand_user_path(source if isinstance(source, Path) else source(progress)).absolute()
            if not skip_discovery and (datasets := list_dataset_choices(path)):
                open_selected = partial(
                    self.open_dataset,
                    project_directory=project_directory,
                    reviewer=reviewer,
                    skip_discovery=True,
                )
                return partial(
                    self.multiple_datasets_detected.emit,
                    {name: partial(open_selected, dataset_path) for name, dataset_path in datasets.items()},
                )
            try:
                return partial(
                    self._on_dataset_opened,
                    str(path),
                    open_project(path, project_directory, reviewer, progress),
                )
            except AmbiguousProjectError as error:
                titles = {
                    directory: f"{directory.name}: {text}" for directory, text in error.candidates.items()
                }
                titles[error.new_directory] = "Start an empty project"
                open_in = partial(self.open_dataset, path, reviewer=reviewer, skip_discovery=True)
                openers = {title: partial(open_in, directory) for directory, title in titles.items()}
                return partial(self.multiple_projects_detected.emit, openers)
            except BagSettingsError as error:
                reopen = partial(self.open_dataset, path, project_directory, reviewer, skip_discovery=True)
                chooser = _create_topic_chooser(path, error.project_directory, error.recording)
                return partial(self.topics_requested.emit, chooser, str(error), reopen)

        if self._task:
            self._task.cancelled = True
        self._task = self._state.session.tasks.start_task("Opening", load_project, lambda finish: finish())

    def open_recent(self, path: str) -> None:
        """Open the recent dataset at `path` with its last used project."""
        project_directory = self._preferences.get_value(f"project-of/{compute_digest(path)}", str, "")
        # A default project is looked up again, since the directory may now hold another log.
        is_explicit = (
            project_directory and Path(project_directory).parent != get_data_home().absolute() / "projects"
        )
        self.open_dataset(Path(path), Path(project_directory) if is_explicit else None, skip_discovery=True)

    def reload_dataset(self) -> None:
        """Reopen the dataset, after the project's configuration of it has changed."""
        if project := self._state.session.project:
            self.open_dataset(
                Path(self._path), project.folder, project.verdicts.reviewer, skip_discovery=True
            )

    def request_topics(self) -> None:
        """Emit `topics_requested` for the open bag."""
        if project := self._state.session.project:
            self._state.session.tasks.start_task(
                "Reading topics",
                lambda _: _create_topic_chooser(project.dataset.root, project.folder),
                lambda chooser: self.topics_requested.emit(chooser, "", self.reload_dataset),
            )

    def _on_dataset_opened(self, path: str, project: Project) -> None:
        state = self._state
        dataset = project.dataset
        state.close_project()
        if path != self._path:
            state.session.show_message("")  # the last message concerned another dataset
        self._path = path
        self._preferences.add_recent("recent", path)
        self._preferences.set_value(f"project-of/{compute_digest(path)}", str(project.folder))
        bookmark = self._preferences.get_value(_get_bookmark_key(project), _Bookmark, _Bookmark())
        scene = next((scene for scene in dataset.scenes if scene.id == bookmark.scene), dataset.scenes[0])
        camera = bookmark.camera if bookmark.camera in dataset.cameras else dataset.cameras[0]
        start = FrameLocation(scene, min(bookmark.frame_index, scene.frame_count - 1), camera)
        state.open_project(project, start, bookmark.target)

        def on_files_counted(file_counts: list[SensorFileCount]) -> None:
            if state.session.project is not project:
                return
            state.session.set_file_counts(file_counts)
            scenes_with_images = {
                count.scene
                for count in file_counts
                if count.sensor == camera and count.is_keyframe and count.present_count
            }
            # In a partial download, start at the first scene that has images.
            if (
                not bookmark.scene
                and state.frames.location == start
                and scenes_with_images
                and scene.name not in scenes_with_images
            ):
                state.frames.seek_frame(
                    FrameLocation(
                        next(
                            candidate for candidate in dataset.scenes if candidate.name in scenes_with_images
                        ),
                        0,
                        camera,
                    )
                )

        state.session.tasks.start_task(
            "Counting files", lambda _: dataset.count_sensor_files(), on_files_counted
        )

    def save_bookmark(self) -> None:
        state = self._state
        assert state.session.project and state.frames.location
        scene, frame_index, camera = state.frames.location
        bookmark = _Bookmark(scene.id, frame_index, camera, state.options.target)
        self._preferences.set_value(_get_bookmark_key(state.session.project), bookmark)


def _create_topic_chooser(
    path: Path, project_directory: Path, recording: RecordingTopics | None = None
) -> TopicChooser:
    from dopplerlens.core.datasets.bags.choices import create_chooser  # it imports the bag libraries

    return create_chooser(path, project_directory, recording)


def _get_bookmark_key(project: Project) -> str:
    return f"bookmarks/{compute_digest(str(project.folder))}"


class _WorkspaceState(Struct):
    review_mode: ReviewMode = field(default="closed", name="desk")
    queue_filter: QueueFilter = field(default=QueueFilter(), name="wanted")
    is_evaluating: bool = field(default=False, name="evaluating")
    runs: tuple[str, ...] = ()  # the displayed run, then the comparison run if there is one
    view: str | None = None  # the label source or scene model path that is scored


class WorkspaceRestorer(QObject):
    """Saves the active workspace per project, and restores it when the project opens.

    `save_bookmark` saves the location and the velocity frame. `show_failures` opens the Evaluate workspace.
    """

    def __init__(
        self,
        session: Session,
        options: Options,
        frames: Frames,
        review_queue: ReviewQueueController,
        evaluation: EvaluationController,
        failure_cases: FailureCaseController,
        save_bookmark: Callable[[], object],
        show_failures: Callable[[Choice | None], object],
    ) -> None:
        super().__init__(session)
        self._session = session
        self._review_queue = review_queue
        self._evaluation = evaluation
        self._failure_cases = failure_cases
        self._save_bookmark = save_bookmark
        self._show_failures = show_failures
        self._preference_key = ""  # of the open project
        self.save_timer = QTimer(self, singleShot=True, interval=_SAVE_DELAY_MS)
        self.save_timer.timeout.connect(self._save_state)
        for signal in (
            frames.location_changed,
            options.changed,
            review_queue.changed,
            evaluation.changed,
            evaluation.active_changed,
        ):
            signal.connect(self._schedule_save)
        session.project_opened.connect(self._on_project_opened)
        session.project_about_to_close.connect(self._on_project_about_to_close)

    def _on_project_opened(self) -> None:
        assert self._session.project
        self._preference_key = f"work/{compute_digest(str(self._session.project.folder))}"
        workspace_state = self._session.preferences.get_value(
            self._preference_key, _WorkspaceState, _WorkspaceState()
        )
        self._review_queue.restore_filter(workspace_state.queue_filter)
        if workspace_state.is_evaluating:
            runs = [Path(run) for run in workspace_state.runs]
            runs_exist = runs and all(run.is_dir() for run in runs)
            comparison_run = runs[1] if runs[1:] else None
            self._show_failures(Choice(runs[0], comparison_run, workspace_state.view) if runs_exist else None)
        else:
            self._review_queue.set_mode(workspace_state.review_mode)

    def _schedule_save(self) -> None:
        if not self.save_timer.isActive():
            self.save_timer.start()

    def _save_state(self) -> None:
        if not self._preference_key:
            return
        if not self._failure_cases.is_open:  # a case's frame and target are temporary
            self._save_bookmark()
        analysis = self._evaluation.analysis
        queue_filter = structs.replace(self._review_queue.queue_filter, label_set=None)
        runs = tuple(str(run) for run in analysis.choice[:2] if run) if analysis else ()
        # A named set may be deleted before the next session, so its queue is not restored.
        mode: ReviewMode = "closed" if self._review_queue.queue_filter.label_set else self._review_queue.mode
        workspace_state = _WorkspaceState(
            mode, queue_filter, self._evaluation.is_active, runs, analysis.choice.view if analysis else None
        )
        self._session.preferences.set_value(self._preference_key, workspace_state)

    def _on_project_about_to_close(self) -> None:
        self._save_state()
        self._preference_key = ""
