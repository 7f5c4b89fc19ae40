"""The main window, which builds and lays out the controllers, menus, views and panels."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtCore import QByteArray, QSize, Qt
from PySide6.QtGui import QCloseEvent
from PySide6.QtWidgets import QMainWindow, QMessageBox, QSplitter, QStackedWidget, QTabBar, QWidget

from dopplerlens.app.gui.commands.general import (
    build_file_menu,
    build_go_menu,
    build_help_menu,
    build_view_menu,
)
from dopplerlens.app.gui.commands.model import (
    JobLauncher,
    build_evaluate_menu,
    build_jobs_menu,
    build_model_menu,
)
from dopplerlens.app.gui.commands.review import build_label_menu, build_object_menu, build_review_menu
from dopplerlens.app.gui.dialogs.base import choose_dataset, choose_project, choose_topics
from dopplerlens.app.gui.panels.banners import (
    ErrorBanner,
    NextStepBanner,
    SegmentationBanner,
    StatusBar,
    WelcomePage,
)
from dopplerlens.app.gui.panels.calibration_panel import CalibrationPanel
from dopplerlens.app.gui.panels.filter_panel import FilterPanel
from dopplerlens.app.gui.panels.frame_tables import LabelTable, ObjectTable
from dopplerlens.app.gui.panels.inspector import Inspector
from dopplerlens.app.gui.panels.jobs_panel import JobsPanel
from dopplerlens.app.gui.panels.object_panels import ObjectDetailPanel
from dopplerlens.app.gui.panels.proposal_panel import ProposalPanel
from dopplerlens.app.gui.panels.review_queue_panel import ReviewQueuePanel
from dopplerlens.app.gui.panels.scene_list import SceneList
from dopplerlens.app.gui.panels.scene_panel import ScenePanel
from dopplerlens.app.gui.panels.tool_bar import ToolBar
from dopplerlens.app.gui.state.evaluation import EvaluationController
from dopplerlens.app.gui.state.failure_cases import FailureCaseController
from dopplerlens.app.gui.state.frames import Playback
from dopplerlens.app.gui.state.inference import FollowUpController, InferenceController
from dopplerlens.app.gui.state.jobs import JobMonitor
from dopplerlens.app.gui.state.object_review import ObjectReviewController
from dopplerlens.app.gui.state.opening import DatasetOpener, State, WorkspaceRestorer
from dopplerlens.app.gui.state.pinned_object import PinnedObjectController
from dopplerlens.app.gui.state.proposals import ProposalController, ProposalSourceController
from dopplerlens.app.gui.state.review_queue import ReviewQueueController
from dopplerlens.app.gui.state.segmentation import SegmentationController
from dopplerlens.app.gui.state.verdicts import VerdictController
from dopplerlens.app.gui.views.bev_view import BevView, MainViewStack
from dopplerlens.app.gui.views.camera_view import CameraView, CropView
from dopplerlens.app.gui.views.point_cloud_view import PointCloudView
from dopplerlens.app.gui.views.timeline import Timeline
from dopplerlens.app.gui.widgets import ActionRegistry, create_column, create_scroll_area, wrap_layout
from dopplerlens.app.gui.workspaces import WORKSPACES, Workspaces
from dopplerlens.core.datasets.bags.discovery import NO_CAMERA_NAME
from dopplerlens.core.failures.records import Choice
from dopplerlens.core.questions.records import CAMERA

if TYPE_CHECKING:
    from dopplerlens.app.gui.evaluate.workspace import EvaluateWorkspace

_DEFAULT_SIZE = QSize(1600, 960)
_CAMERA_AND_TIMELINE_HEIGHTS = [3800, 1200]  # only the ratio matters
_EVALUATE_MODULE = "dopplerlens.app.gui.evaluate.workspace"


class MainWindow(QMainWindow):
    def __init__(self, state: State, opener: DatasetOpener) -> None:
        super().__init__()
        self.setWindowTitle("Dopplerlens")
        self.state = state
        self.opener = opener
        self._evaluate_workspace: EvaluateWorkspace | None = None
        self._build_controllers()
        self._build_menus()
        self._build_central_widget()
        self._build_docks()
        if not self.restoreGeometry(QByteArray(state.session.preferences.get_value("geometry", bytes, b""))):
            self.resize(_DEFAULT_SIZE.boundedTo(self.screen().availableSize()))
            if self.size() != _DEFAULT_SIZE:
                self.setWindowState(Qt.WindowState.WindowMaximized)
        state.session.project_opened.connect(self._on_project_opened)
        self.review_queue.changed.connect(self._show_workspace)
        self.failure_cases.current_changed.connect(self._show_workspace)
        self.workspace_restorer = WorkspaceRestorer(
            state.session,
            state.options,
            state.frames,
            self.review_queue,
            self.evaluation,
            self.failure_cases,
            opener.save_bookmark,
            self._open_evaluate_workspace,
        )
        opener.multiple_datasets_detected.connect(partial(choose_dataset, self))
        opener.multiple_projects_detected.connect(partial(choose_project, self))
        opener.topics_requested.connect(partial(choose_topics, self, state.session))

    def _build_controllers(self) -> None:
        session, options, selection, verdicts, frames = self.state.parts
        self.inference = InferenceController(session, options, verdicts, frames)
        self.pinned = PinnedObjectController(session, options, selection, frames, self.inference)
        self.playback = Playback(session, selection, frames)
        self.segmentation = SegmentationController(session, options, frames, self.playback)
        self.segmentation.window_segmented.connect(self.inference.prefetch_objects)
        self.inference.model_changed.connect(self._enable_required_segmentation)
        self.verdict_controller = VerdictController(session, options, selection, verdicts, frames)
        self.review_queue = ReviewQueueController(
            session, options, selection, verdicts, frames, self.verdict_controller
        )
        self.jobs = JobMonitor(session)
        self.jobs.ended.connect(
            lambda _, status: frames.refresh_masks() if status.job.kind == "segment" else None
        )
        predictions = self.inference.scene_predictions
        self.follow_ups = FollowUpController(session, frames, self.inference)
        self.proposals = ProposalController(options, frames, predictions)
        self.proposal_source = ProposalSourceController(session, options, predictions)
        self.object_review = ObjectReviewController(
            session,
            options,
            selection,
            verdicts,
            frames,
            self.verdict_controller,
            self.review_queue,
            self.pinned,
        )
        self.evaluation = EvaluationController(session, verdicts, self.jobs)
        self.failure_cases = FailureCaseController(
            session, options, selection, verdicts, frames, self.evaluation
        )
        self.playback.changed.connect(lambda: predictions.set_playing(self.playback.is_playing))

    def _build_menus(self) -> None:
        """Build the menus. They reach the views, which are built later, through callbacks."""
        inference = self.inference
        verdict_controller = self.verdict_controller
        failure_cases = self.failure_cases
        session, options, selection, verdicts, frames = self.state.parts
        actions = self.commands = ActionRegistry(self, session.preferences)
        self.job_launcher = JobLauncher(
            self, session, options, selection, frames, inference, self.jobs, self.show_jobs
        )
        build_file_menu(actions, session, options, frames, self.opener, self.proposals, self.proposal_source)
        build_label_menu(
            actions,
            session,
            selection,
            frames,
            verdict_controller,
            self.object_review,
            inference,
            failure_cases,
            self.playback,
            lambda field: self.scene_panel.open_correction_dialog(field),
        )
        build_object_menu(actions, self.object_review)
        build_review_menu(actions, session, options, verdicts, frames, self.review_queue, self.open_workspace)
        build_go_menu(actions, selection, frames, self.playback, self._step_label)
        build_view_menu(
            actions, options, self._show_dock, self._fit_views, lambda: self.workspaces.reset_layout()
        )
        build_model_menu(
            actions,
            selection,
            frames,
            inference,
            self.follow_ups,
            verdict_controller,
            self.proposals,
            self.job_launcher,
            self.segmentation,
            self._show_dock,
        )
        build_evaluate_menu(
            actions, self.evaluation, failure_cases, self.open_workspace, lambda: self.evaluate_workspace
        )
        build_jobs_menu(actions, session, self.jobs, inference, self.show_jobs, self.show_failures)
        build_help_menu(actions)

    def _build_central_widget(self) -> None:
        commands = self.commands
        session, options, selection, verdicts, frames = self.state.parts
        self.tabs = QTabBar(expanding=False, drawBase=False)
        for name in WORKSPACES:
            self.tabs.addTab(name)
        self.tabs.tabBarClicked.connect(
            lambda index: self.open_workspace(WORKSPACES[index]) if index >= 0 else None
        )
        self.tool_bar = ToolBar(session, options, frames, self.inference, self.jobs, commands, self.tabs)
        self.status_bar = StatusBar(session, self.segmentation)
        self.addToolBar(self.tool_bar)
        self.setStatusBar(self.status_bar)
        self.tool_bar.hide()
        self.status_bar.hide()
        self.camera = CameraView(
            session, options, selection, frames, self.proposals, self.pinned, self.inference
        )
        self.banner = ErrorBanner(session, self.opener.reload_dataset)
        self.verdict_controller.recorded.connect(self.banner.hide)
        self.next_step_banner = NextStepBanner(
            session, self.jobs, partial(self.job_launcher.open_training, "quick"), self.show_failures
        )
        self.segmentation_banner = SegmentationBanner(self.segmentation)
        self.timeline = Timeline(
            options, verdicts, frames, self.playback, self.pinned, self.failure_cases, commands
        )
        self.welcome = WelcomePage(session, commands["open"], commands["open_bag"], commands["demo"])
        self._pages = QStackedWidget()
        self._central_stack = QStackedWidget()
        splitter = QSplitter(Qt.Orientation.Vertical, childrenCollapsible=False)
        self.main_views = MainViewStack(self.camera, self._create_bev_view)
        splitter.addWidget(self.main_views)
        splitter.addWidget(self.timeline)
        splitter.setSizes(_CAMERA_AND_TIMELINE_HEIGHTS)
        self._central_stack.addWidget(splitter)
        self._pages.addWidget(self.welcome)
        self._pages.addWidget(
            wrap_layout(
                create_column(
                    self.banner, self.next_step_banner, self.segmentation_banner, self._central_stack
                )
            )
        )
        self.setCentralWidget(self._pages)

    def _build_docks(self) -> None:
        state = self.state
        commands = self.commands
        inference = self.inference
        review_queue = self.review_queue
        session, options, selection, verdicts, frames = self.state.parts
        proposals = self.proposals
        self.bev_view = self._create_bev_view()
        self.point_cloud_view = PointCloudView(session, options, selection, frames, proposals, self.pinned)
        self.scenes = SceneList(session, frames, commands["survey"])
        self.object_table = ObjectTable(selection, frames)
        self.table = LabelTable(options, selection, frames)
        self.table.doubleClicked.connect(lambda: commands["correct"].trigger())
        self.crop = CropView(session, options, selection, frames, review_queue)
        self.review_queue_panel = ReviewQueuePanel(session, review_queue, self.object_review, commands)
        self.object_panel = ObjectDetailPanel(frames, self.object_review, commands)
        self.filter_panel = FilterPanel(session, options, frames)
        self.jobs_panel = JobsPanel(self.jobs, commands)
        self.proposal_panel = ProposalPanel(options, frames, proposals, self.proposal_source)
        self.scene_panel = ScenePanel(session, options, verdicts, frames)
        self.calibration = CalibrationPanel(session, options, frames, self.opener.reload_dataset)
        self.inspector = Inspector(
            state,
            inference,
            self.follow_ups,
            self.verdict_controller,
            review_queue,
            proposals,
            self.pinned,
            self.scene_panel.questions,
            commands,
        )
        panels: dict[str, QWidget] = {
            "Scenes": self.scenes,
            "Desk": self.review_queue_panel,
            "Objects": self.object_table,
            "Labels": self.table,
            "Close-up": self.crop,
            "Object": self.object_panel,
            "Bird's-eye": self.bev_view,
            "Inspector": create_scroll_area(self.inspector),
            "Filter": create_scroll_area(self.filter_panel),
            "Jobs": self.jobs_panel,
            "3D": self.point_cloud_view,
            "Proposals": self.proposal_panel,
            "Scene": create_scroll_area(self.scene_panel),
            "Calibration": create_scroll_area(self.calibration),
        }
        panels |= {title: QWidget() for title in ("Cases", "Case", "Radar evidence")}  # populated lazily
        self.workspaces = Workspaces(self, session.preferences, panels)
        docks = self.workspaces.docks
        commands.get_menu("&View").addActions([dock.toggleViewAction() for dock in docks.values()])
        self.workspaces.watch_visibility("Filter", self.filter_panel.set_in_view)
        self.workspaces.watch_visibility("Jobs", self.jobs_panel.set_in_view)
        self.workspaces.watch_visibility("Scene", self.scene_panel.set_in_view)
        self.workspaces.watch_visibility("Labels", self.table.set_in_view)
        for signal in (proposals.picked, self.proposal_source.imported):
            signal.connect(lambda: self.workspaces.raise_dock("Proposals"))

    @property
    def evaluate_workspace(self) -> EvaluateWorkspace:
        """The Evaluate workspace, built on first use to keep its imports out of startup."""
        if self._evaluate_workspace is None:
            from dopplerlens.app.gui.evaluate.workspace import EvaluateWorkspace

            self._evaluate_workspace = workspace = EvaluateWorkspace(
                self.commands,
                self.state,
                self.evaluation,
                self.failure_cases,
                self.review_queue,
                self.jobs,
                self.job_launcher.open_stress_test,
                self._load_evaluated_model,
            )
            self._central_stack.addWidget(workspace.page)
            panels = {
                "Cases": workspace.case_list,
                "Case": create_scroll_area(workspace.case_panel),
                "Radar evidence": workspace.case_geometry_view,
            }
            for title, panel in panels.items():
                self.workspaces.docks[title].setWidget(panel)
        return self._evaluate_workspace

    def open_workspace(self, name: str) -> None:
        if name == "Evaluate":
            self.show_failures()
        else:
            self.evaluation.close_workspace()
            self.review_queue.set_mode("objects" if name == "Review" else "closed")

    def show_failures(self, run_directory: Path | None = None) -> None:
        self._open_evaluate_workspace(Choice(run_directory) if run_directory else None)

    def _open_evaluate_workspace(self, choice: Choice | None) -> None:
        if self.state.session.tasks.ensure_imported(
            _EVALUATE_MODULE, partial(self._open_evaluate_workspace, choice)
        ):
            self.review_queue.set_mode("closed")
            self.evaluation.open_workspace(choice)

    def show_jobs(self, run_directory: Path | None = None) -> None:
        self.workspaces.raise_dock("Jobs")
        self.jobs.select_job(run_directory or self.jobs.selected)

    def closeEvent(self, event: QCloseEvent) -> None:
        if any(task.confirm_on_quit and not task.cancelled for task in self.state.session.tasks.running):
            answer = QMessageBox.question(
                self, "Quit", "An export or import is still running. Stop it and quit?"
            )
            if answer != QMessageBox.StandardButton.Yes:
                event.ignore()
                return
        self.state.session.preferences.set_value("geometry", self.saveGeometry().data())
        self.workspaces.save_layout()
        self.playback.stop_playback()
        self.inference.stop_inference()
        self.segmentation.stop_segmentation()
        self.jobs.stop_polling()
        self.object_review.stop_loading()
        self.point_cloud_view.stop_rendering()
        if self._evaluate_workspace:
            self._evaluate_workspace.detail_loader.stop_loading()
        self.state.close_session()

    def _create_bev_view(self) -> BevView:
        session, options, selection, _, frames = self.state.parts
        return BevView(
            session,
            options,
            selection,
            frames,
            self.proposals,
            self.pinned,
            self.inference,
            self.review_queue,
        )

    def _enable_required_segmentation(self) -> None:
        if self.inference.model_name == CAMERA and self.inference.model_status == "loading":
            self.segmentation.set_enabled(True, save=False)

    def _show_dock(self, name: str) -> None:
        self.workspaces.raise_dock(name)

    def _fit_views(self) -> None:
        for view in (*self.findChildren(BevView), self.camera, self.point_cloud_view):
            view.fit_view()

    def _step_label(self, offset: int) -> None:
        """Move by `offset` rows in the list of the current workspace: cases, labels or the review queue."""
        if self.evaluation.is_active:
            self.failure_cases.step_case(offset)
        elif self.review_queue.mode == "closed":
            self.table.move_selection(offset)
        elif self.review_queue.mode == "objects":
            self.object_review.step_object(offset)
        else:
            self.review_queue.step_item(offset)

    def _load_evaluated_model(self, name: str) -> None:
        self.inference.load_model(name)
        self._show_dock("Inspector")

    def _show_workspace(self) -> None:
        if self._pages.currentIndex() == 0:
            return
        if self.review_queue.mode != "closed":
            self.evaluation.close_workspace()
        name = (
            "Evaluate"
            if self.evaluation.is_active
            else "Explore"
            if self.review_queue.mode == "closed"
            else "Review"
        )
        if name != "Explore":
            self.playback.stop_playback()
        is_overview = self.evaluation.is_active and not self.failure_cases.is_open
        self._central_stack.setCurrentIndex(
            self._central_stack.indexOf(self.evaluate_workspace.page) if is_overview else 0
        )
        self.tabs.setCurrentIndex(WORKSPACES.index(name))
        layout_name = "Objects" if self.review_queue.mode == "objects" else name
        self.timeline.set_plot_visible(layout_name != "Objects")  # the filmstrip has its own plot
        self.workspaces.show_workspace("Case" if self.failure_cases.is_open else layout_name)

    def _on_project_opened(self) -> None:
        assert self.state.session.project
        dataset = self.state.session.project.dataset
        self.setWindowTitle(
            f"{dataset.root.name} {dataset.version}{' (simulated)' * dataset.simulated} – Dopplerlens"
        )
        if self._pages.currentIndex() == 0:
            self._pages.setCurrentIndex(1)
            self.tool_bar.show()
            self.status_bar.show()
            self._show_workspace()
        self.main_views.show_view(has_camera=dataset.cameras[0] != NO_CAMERA_NAME)
