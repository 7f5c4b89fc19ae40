"""The current frame's radar proposals: their source, and the selected one."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from PySide6.QtCore import QObject, Signal

from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.scene_predictions import ScenePredictionCache
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.tasks import Task
from dopplerlens.app.rendering.point_cloud import ProjectedCloud
from dopplerlens.core.project import Project
from dopplerlens.core.radar.associations import (
    CLUSTERING_BASELINE,
    Associations,
    ProposalHistory,
    ProposalSource,
)
from dopplerlens.core.radar.imported_proposals import (
    CentreImportResult,
    ImportedCentresSummary,
    find_unused_name,
    import_centres,
    list_centres,
    read_centres,
    remove_centres,
)


class ProposalController(QObject):
    changed = Signal()
    picked = Signal()  # by the user, in a view

    def __init__(self, options: Options, frames: Frames, predictions: ScenePredictionCache) -> None:
        super().__init__(options)
        self._options = options
        self._frames = frames
        self._predictions = predictions
        self.associations: Associations | None = None
        self.selected_index: int | None = None
        self.history: ProposalHistory | None = None
        self._tracked_proposal: tuple[Associations, int] | None = None  # kept during inference
        frames.rows_changed.connect(self._update_associations)
        predictions.changed.connect(self._update_associations)

    @property
    def cloud(self) -> ProjectedCloud | None:
        """The current point cloud, with the model's proposals if they are the source and are ready."""
        cloud = self._frames.cloud
        prediction = self._predictions.current_prediction
        if cloud and prediction and cloud.associations.source == prediction.associations.source:
            return replace(cloud, associations=prediction.associations)
        return cloud

    def pick_proposal(self, index: int | None) -> None:
        """Select the proposal at `index`, and emit `picked` unless it is None."""
        self.select_proposal(index)
        if index is not None:
            self.picked.emit()

    def select_proposal(self, index: int | None) -> None:
        self._tracked_proposal = (
            (self.associations, index) if self.associations and index is not None else None
        )
        self._set_selected_index(index)

    def _set_selected_index(self, index: int | None) -> None:
        self.selected_index = index
        self.history = (
            self.associations.build_history(index) if self.associations and index is not None else None
        )
        self.changed.emit()

    def _update_associations(self) -> None:
        """Update `associations`, keeping the same object selected across sweeps."""
        cloud = self.cloud
        previous = self.associations
        self.associations = cloud.associations if cloud and self._options.display.proposals else None
        if self.associations is previous:
            return
        if self.associations and self.associations.source.kind == "model" and self._predictions.is_pending:
            self._set_selected_index(None)
        else:
            self.select_proposal(
                self.associations.find_matching_proposal(*self._tracked_proposal)
                if self.associations and self._tracked_proposal
                else None
            )


class ProposalSourceController(QObject):
    changed = Signal()
    imported = Signal()

    def __init__(self, session: Session, options: Options, predictions: ScenePredictionCache) -> None:
        super().__init__(session)
        self._session = session
        self._options = options
        self._predictions = predictions
        self._imported_names: list[str] = []
        self._read_task: Task | None = None
        session.project_opened.connect(self._refresh_imported_names)
        session.project_closing.connect(self._cancel_read)
        options.changed.connect(self.changed)
        predictions.model_changed.connect(self.changed)

    @property
    def available_sources(self) -> list[ProposalSource]:
        model_sources = [self._predictions.proposal_source] if self._predictions.proposal_source else []
        return [
            CLUSTERING_BASELINE,
            *model_sources,
            *(ProposalSource("imported", name) for name in self._imported_names),
        ]

    @property
    def current(self) -> ProposalSource:
        centres = self._options.centres
        return centres if isinstance(centres, ProposalSource) else ProposalSource("imported", centres.name)

    def select_source(self, source: ProposalSource) -> None:
        self._cancel_read()
        if source.kind != "imported":
            self._options.use_centres(source)
        elif project := self._session.project:
            self._read_task = self._session.tasks.start_task(
                "Reading detections",
                lambda _: read_centres(project.folder, source.name),
                self._options.use_centres,
            )

    def import_table(self, table_path: Path) -> None:
        if project := self._session.project:
            run_import = partial(
                import_centres,
                project.dataset,
                project.folder,
                table_path,
                find_unused_name(project.folder, table_path),
            )
            self._session.tasks.start_task(
                "Importing detections", run_import, partial(self._on_import_finished, project)
            ).confirm_on_quit = True

    def remove_current_source(self) -> None:
        if (project := self._session.project) and (source := self.current).kind == "imported":
            self.select_source(CLUSTERING_BASELINE)
            self._session.tasks.start_task(
                "Removing detections",
                lambda _: remove_centres(project.folder, source.name),
                lambda _: self._refresh_imported_names(),
            )

    def _on_import_finished(self, project: Project, result: CentreImportResult) -> None:
        self._session.show_message(" ".join([f"Imported {result.imported.description}.", *result.warnings]))
        if project is self._session.project:
            self._options.use_centres(result.imported)
            self._refresh_imported_names()
            self.imported.emit()

    def _cancel_read(self) -> None:
        if self._read_task:
            self._read_task.cancelled = True

    def _refresh_imported_names(self) -> None:
        if project := self._session.project:
            self._session.tasks.start_task(
                "Listing detections",
                lambda _: list_centres(project.folder),
                partial(self._on_imports_listed, project),
            )

    def _on_imports_listed(self, project: Project, summaries: list[ImportedCentresSummary]) -> None:
        if project is self._session.project:
            self._imported_names = [summary.name for summary in summaries]
            self.changed.emit()
