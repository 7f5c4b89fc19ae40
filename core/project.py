"""The Python API: a dataset together with its project directory."""

import getpass
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec import structs

from dopplerlens.core.datasets.availability import require_available
from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import CameraRecord, Scene
from dopplerlens.core.datasets.validation.offsets import (
    SensorOffsets,
    estimate_offsets,
    select_neighbor_scenes,
)
from dopplerlens.core.exports.export import check_export, estimate_export, export_labels
from dopplerlens.core.exports.manifest import ExportEstimate, Manifest
from dopplerlens.core.exports.named_sets import NamedSet, open_set
from dopplerlens.core.exports.scene_questions import SceneExport, check_scene_export
from dopplerlens.core.exports.selection import ExportOptions
from dopplerlens.core.exports.track_table import export_tracks
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.labels.bulk import LabelStore, label_dataset
from dopplerlens.core.labels.frames import LabelledFrame, label_frame, require_boxes
from dopplerlens.core.labels.records import LabelId
from dopplerlens.core.labels.settings import (
    LabelSettings,
    get_filter_name,
    migrate_window_settings,
    read_label_settings,
    save_label_settings,
    select_sensors,
)
from dopplerlens.core.masks.cache import PROJECT_MASKS_DIRECTORY, MaskCache
from dopplerlens.core.projects.directory import (
    PROJECT_FILES,
    open_project_directory,
    require_outside_dataset,
)
from dopplerlens.core.scenes.labels import SceneWindow, label_scenes
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import expand_user_path, get_data_home
from dopplerlens.core.utils.names import normalize_names
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.core.verdicts.application import review_frame
from dopplerlens.core.verdicts.log import VerdictLog
from dopplerlens.core.verdicts.overwrite_guard import check_safe_to_overwrite, record_sheet_output
from dopplerlens.core.verdicts.scene_answers import ReviewedWindow, review_window
from dopplerlens.core.verdicts.schema import ReviewedLabel


@dataclass(frozen=True)
class Project:
    """A dataset, the directory that stores the user's work on it, and its verdict log."""

    folder: Path
    dataset: Dataset
    verdicts: VerdictLog

    @property
    def cache(self) -> Path:
        return self.folder / "cache"

    @property
    def masks(self) -> MaskCache:
        return MaskCache(self.folder / PROJECT_MASKS_DIRECTORY)

    @property
    def filters(self) -> Path:
        return self.folder / "filters"

    @property
    def label_settings(self) -> LabelSettings:
        """Return the stored settings, which apply wherever a `settings` parameter is None."""
        return read_label_settings(self.folder)

    def save_label_settings(self, settings: LabelSettings) -> None:
        """Make `settings`, except `cameras`, the default of the window, the commands and this API."""
        require_boxes(self.dataset, settings)
        radars = select_sensors(settings.radars, self.dataset.radars, "radar")
        # The window's radar list matches the dataset's spelling.
        is_all = "all" in map(str.lower, settings.radars)
        save_label_settings(self.folder, structs.replace(settings, radars=("all",) if is_all else radars))

    def scenes(self, names: str | Sequence[str] = ()) -> list[Scene]:
        """Return the scenes that match any name, split, condition or road in `names`; all for none."""
        requested_names = {name.lower() for name in normalize_names(names)}
        tags = {
            scene: {tag.lower() for tag in (scene.name, scene.split, scene.road, *scene.conditions) if tag}
            for scene in self.dataset.scenes
        }
        if unknown := requested_names.difference(*tags.values()):
            example = self.dataset.scenes[0].name
            raise UserError(f"No scene, split or condition is called {min(unknown)}. Try one like {example}.")
        return [
            scene for scene, scene_tags in tags.items() if scene_tags & requested_names or not requested_names
        ]

    def frame(
        self,
        frame_id: str,
        camera: str | None = None,
        settings: LabelSettings | None = None,
        *,
        tracked: bool = False,
    ) -> LabelledFrame:
        """Label one frame, by default on the settings' first camera. With `tracked`, it has `objects`."""
        settings = settings or self.label_settings
        scene, index = self.dataset.find_frame(frame_id)
        (scene_data,) = self.dataset.drives([scene])
        cameras = (
            select_sensors([camera], self.dataset.cameras, "camera")
            if camera
            else settings.resolve_cameras(self.dataset)
        )
        return label_frame(
            self.dataset,
            scene_data,
            scene_data.frames[index],
            cameras[0],
            settings,
            "always" if tracked else "required",
        )

    def reviewed(self, labelled: LabelledFrame) -> list[ReviewedLabel]:
        """Return a frame's labels with the active verdicts applied, the ego-speed label first."""
        return review_frame(labelled.labels, self.verdicts.get_active_verdicts([labelled.frame.id]))

    def label(
        self,
        settings: LabelSettings | None = None,
        scenes: str | Sequence[str] = (),
        progress: Progress = ignore_progress,
    ) -> LabelStore:
        """Label every frame of `scenes`, or load those labels from the cache."""
        require_available(self.dataset.root)
        settings = settings or self.label_settings
        return label_dataset(self.dataset, self.cache, settings, self.scenes(scenes), progress)

    def export(
        self,
        out: Path | str,
        kind: str | None = None,
        settings: LabelSettings | None = None,
        scenes: str | Sequence[str] = (),
        target: VelocityFrame = "ground",
        max_labels: int | None = None,
        progress: Progress = ignore_progress,
        *,
        label_set: str | None = None,
        reviewed_only: bool = False,
        balance: bool = False,
        heading: bool = False,
        mask_pixels: bool = False,
    ) -> Manifest:
        """Write the kept labels to `out` in the format `kind`, by default the suffix of `out`.

        `label_set` restricts the export to the labels of that named set, and supplies its settings.
        `reviewed_only` keeps only accepted and corrected labels, and `balance` as many moving as stationary.
        `heading` adds a speed-and-heading question, and `mask_pixels` draws query pixels from masks.
        """
        out = self.checked_output(out)
        kind = (kind or out.suffix[1:]).lower()
        check_export(kind, out, max_labels)
        store, named_set = self._load_export_labels(settings, scenes, label_set, progress)
        filter_name = get_filter_name(store.settings.filter, self.filters)
        return export_labels(
            self.dataset,
            store,
            self.verdicts,
            kind,
            out,
            target,
            progress,
            max_labels,
            named_set,
            filter_name=filter_name,
            options=ExportOptions(
                reviewed_only=reviewed_only, balance=balance, heading=heading, mask_pixels=mask_pixels
            ),
        )

    def estimate(
        self,
        kind: str,
        settings: LabelSettings | None = None,
        scenes: str | Sequence[str] = (),
        target: VelocityFrame = "ground",
        max_labels: int | None = None,
        progress: Progress = ignore_progress,
        *,
        label_set: str | None = None,
        reviewed_only: bool = False,
        balance: bool = False,
        heading: bool = False,
        mask_pixels: bool = False,
    ) -> ExportEstimate:
        """Estimate the size of the output that `export` would write for these arguments."""
        check_export(kind, max_labels=max_labels)
        store, named_set = self._load_export_labels(settings, scenes, label_set, progress)
        options = ExportOptions(
            reviewed_only=reviewed_only, balance=balance, heading=heading, mask_pixels=mask_pixels
        )
        return estimate_export(
            self.dataset, store, self.verdicts, kind, target, max_labels, progress, named_set, options
        )

    def _load_export_labels(
        self,
        settings: LabelSettings | None,
        scenes: str | Sequence[str],
        label_set: str | None,
        progress: Progress,
    ) -> tuple[LabelStore, NamedSet | None]:
        if label_set is None:
            return self.label(settings, scenes, progress), None
        named_set = open_set(self.folder, label_set, "pixel")
        settings = named_set.resolve_settings(settings or LabelSettings())
        return self.label(settings, scenes or named_set.metadata.scenes, progress), named_set

    def export_tracks(
        self, out: Path | str, scenes: str | Sequence[str] = (), progress: Progress = ignore_progress
    ) -> Manifest:
        """Write the radar's tracks to `out`: a .csv or .parquet table, or .json detection results."""
        return export_tracks(self.dataset, self.scenes(scenes), self.checked_output(out), progress)

    def estimate_offsets(
        self, scene: Scene, camera: str, progress: Progress = ignore_progress
    ) -> SensorOffsets:
        """Estimate the yaw and time offset of `camera` and its radar, in `scene` and the next few."""

        def read_mask_bounds(camera_record: CameraRecord) -> Floats:
            masks = self.masks.read_masks(camera_record)
            return np.reshape(
                [instance.bounds_px for instance in (masks.instances if masks else ())], (-1, 4)
            )

        radar = next(iter(self.dataset.get_facing_radars(camera)), "")
        scenes = select_neighbor_scenes(self.dataset, scene)
        return estimate_offsets(
            self.dataset, scenes, camera, radar, None if self.masks.is_empty else read_mask_bounds, progress
        )

    def label_scenes(
        self, scenes: str | Sequence[str] = (), progress: Progress = ignore_progress
    ) -> list[SceneWindow]:
        """Answer the scene questions from tracks, for each frame that ends ten consecutive sweeps."""
        return label_scenes(self.dataset, self.scenes(scenes), progress)

    def reviewed_window(self, window: SceneWindow) -> ReviewedWindow:
        """Return a window's answers with the active verdicts applied."""
        return review_window(window, self.verdicts.get_active_verdicts([window.frame]))

    def export_scenes(
        self,
        out: Path | str,
        kind: str | None = None,
        scenes: str | Sequence[str] = (),
        progress: Progress = ignore_progress,
        *,
        label_set: str | None = None,
    ) -> Manifest:
        """Write the scene questions to `out` in the format `kind`, by default the suffix of `out`."""
        out = self.checked_output(out)
        kind = (kind or out.suffix[1:]).lower()
        check_scene_export(kind, out)
        return self._build_scene_export(kind, scenes, label_set, progress).write_export(out, progress)

    def estimate_scenes(
        self,
        kind: str,
        scenes: str | Sequence[str] = (),
        progress: Progress = ignore_progress,
        *,
        label_set: str | None = None,
    ) -> ExportEstimate:
        check_scene_export(kind)
        return self._build_scene_export(kind, scenes, label_set, progress).estimate_size()

    def _build_scene_export(
        self, export_format: str, scenes: str | Sequence[str], label_set: str | None, progress: Progress
    ) -> SceneExport:
        named_set = None if label_set is None else open_set(self.folder, label_set, "scene")
        scenes = scenes or (named_set.metadata.scenes if named_set else ())
        windows, verdicts = self.label_scenes(scenes, progress), self.verdicts.get_source_verdicts("scene")
        if named_set:
            frames = named_set.read_frame_ids()
            windows = [window for window in windows if window.frame in frames]
            verdicts = {
                name: label_verdicts
                for name, label_verdicts in verdicts.items()
                if LabelId.from_string(name).frame in frames
            }
        return SceneExport(self.dataset, self.scenes(scenes), windows, verdicts, export_format, named_set)

    def checked_output(self, out: Path | str) -> Path:
        """Return `out` expanded. Raise `UserError` if it is in the dataset or overwrites verdicts.

        For a CSV or Parquet path, also record that the file has no edits now. An import uses that record to
        date the edits in the file.
        """
        check_safe_to_overwrite(out := self.check_output_location(out))
        if out.suffix.lower() in (".csv", ".parquet"):
            record_sheet_output(self.folder, out)
        return out

    def check_output_location(self, path: Path | str) -> Path:
        """Return `path` with `~` expanded. Raise `UserError` if it is in the dataset or a project file."""
        path = expand_user_path(path)
        require_available(self.dataset.root)
        for root in (self.dataset.root, *filter(Path.is_dir, self.dataset.linked_directories)):
            require_outside_dataset(root, path)
        protected_paths = (self.verdicts.path, *(self.folder / name for name in PROJECT_FILES))
        if path.resolve() in [protected.resolve() for protected in protected_paths]:
            raise UserError(f"{path} holds your work on this project. Choose another name.")
        return path


def open_project(
    data: Path | str,
    project: Path | str | None = None,
    reviewer: str | None = None,
    progress: Progress = ignore_progress,
) -> Project:
    """Open a dataset as downloaded, and index it if its tables are new or have changed."""
    directory, dataset = open_project_directory(Path(data), project, progress)
    migrate_window_settings(directory, get_data_home() / "window.ini")
    name = reviewer or os.environ.get("DOPPLERLENS_REVIEWER") or _get_login_name()
    return Project(directory, dataset, VerdictLog(directory / "verdicts.sqlite", name))


def _get_login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "reviewer"
