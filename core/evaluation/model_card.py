"""A model's record of its training data, used to exclude that data from evaluation.

Scene ids can differ between projects, so `resolve_card` matches recordings by their signatures.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct, structs

from dopplerlens.core.datasets.logs import discovery as logs
from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.datasets.signatures import (
    DatasetSignature,
    RecordingIndex,
    RecordingSignature,
    compare_sweeps,
    is_converted_recording,
    is_same_recording,
    match_recordings,
)
from dopplerlens.core.datasets.time_gaps import select_same_recording
from dopplerlens.core.evaluation.slices import collect_conditions
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.projects.directory import find_run_project
from dopplerlens.core.projects.matching import load_registry
from dopplerlens.core.snapshots.pixel_snapshot import (
    SNAPSHOT_DIRECTORY,
    LabelSnapshot,
    SplitName,
    read_manifest,
)
from dopplerlens.core.snapshots.radar_snapshot import WINDOWS, read_radar_manifest
from dopplerlens.core.utils.documents import read_document, save_document
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import expand_user_path

_FORMAT = 2  # format 1 has no `recordings`
_CARD_FILE = "model.json"
_JOB_FILE = "job.json"

Sensor = Literal["camera", "radar"]
# The `sensor` by kind of a card that was stored without one. Any other kind defaults to the camera.
_STORED_KIND_SENSORS: dict[str, Sensor | None] = {"radar4d": "radar", "other": None}


class TrainedRecording(Struct, frozen=True):
    signature: RecordingSignature
    held_out_spans: tuple[tuple[str, str], ...] = ()  # `SceneOrigin.span` of its scenes that were held out


class ModelCard(Struct, frozen=True, kw_only=True):
    format: int = _FORMAT
    kind: str
    sensor: Sensor | None = None  # the model's input; None for an external model whose input is unknown
    target: VelocityFrame = "ground"
    snapshot_hash: str = msgspec.field(default="", name="label_set")  # of the training snapshot
    simulated: bool = False
    trained_on: tuple[str, ...] = ()  # scene ids
    trained_in: tuple[str, ...] = ()  # those scenes' weathers and times of day, where known
    calibrated_on: tuple[str, ...] = ()  # ids of the scenes that fitted its intervals or chose its checkpoint
    held_out_frames: tuple[str, ...] = ()  # of scenes in `trained_on`, after a within-scene split
    mean_ego_speed_mps: float | None = None  # of the training frames
    recordings: tuple[
        TrainedRecording, ...
    ] = ()  # signatures of the training recordings, which may have other ids
    within_recording: tuple[str, ...] = ()  # ids of held-out scenes of those recordings

    def __post_init__(self) -> None:
        structs.force_setattr(self, "sensor", self.sensor or _STORED_KIND_SENSORS.get(self.kind, "camera"))

    @property
    def is_scene_model(self) -> bool:
        """Whether the model answers scene questions from radar windows, instead of pixel questions."""
        return self.sensor == "radar"

    def replace_scenes(self, scenes: Mapping[SplitName, Sequence[Scene]]) -> "ModelCard":
        """Return the card of a model that trains on `scenes["train"]`."""
        trained_ids = dict.fromkeys(scene.id for scene in scenes["train"])
        same_recording_scenes = select_same_recording(scenes["val"], scenes["train"])
        held_out = [scene for scene in same_recording_scenes if scene.id not in trained_ids]
        held_out_spans = defaultdict[str, tuple[tuple[str, str], ...]](tuple)
        for scene in held_out:
            held_out_spans[scene.recording_id] += (scene.origin.span,) if scene.origin else ()
        signatures = dict.fromkeys(scene.origin.recording for scene in scenes["train"] if scene.origin)
        return structs.replace(
            self,
            trained_on=tuple(trained_ids),
            trained_in=collect_conditions(scenes["train"]),
            recordings=tuple(
                TrainedRecording(signature, held_out_spans[signature.id])
                for signature in signatures
                if signature.sweeps or signature.simulation
            ),
            within_recording=tuple(scene.id for scene in held_out),
        )

    def is_in_domain(self, dataset: Dataset) -> bool:
        """Return whether `dataset` has a scene that the model was fitted on, or both are simulated."""
        known_ids = {*self.trained_on, *self.calibrated_on}
        return (self.simulated and dataset.simulated) or any(
            scene.id in known_ids for scene in dataset.scenes
        )

    def has_shared_recording(self, scene_ids: Iterable[str]) -> bool:
        """Return whether the model trained on other frames of one of these scenes' recordings."""
        return not {*self.trained_on, *self.within_recording}.isdisjoint(scene_ids)

    @classmethod
    def from_snapshot(cls, snapshot: LabelSnapshot, kind: str) -> "ModelCard":
        """Return the card of a model of `kind` that trains on `snapshot`."""
        manifest = snapshot.manifest
        held_out = snapshot.get_samples("val") if manifest.within_scene else []
        return cls(
            kind=kind,
            target=manifest.target,
            snapshot_hash=manifest.hash,
            simulated=manifest.simulated,
            calibrated_on=tuple(scene.id for scene in manifest.scenes["val"]),
            held_out_frames=tuple(dict.fromkeys(sample.frame for sample in held_out)),
            mean_ego_speed_mps=manifest.mean_ego_speed_mps,
        ).replace_scenes(manifest.scenes)


def save_card(run: Path, card: ModelCard) -> None:
    save_document(run / _CARD_FILE, card)


def find_card(model_name: str | Path) -> ModelCard | None:
    """Return the card in a run directory, or None for any other model."""
    path = expand_user_path(model_name) / _CARD_FILE
    return (
        read_document(path, ModelCard, _FORMAT, "Copy the run directory again.") if path.is_file() else None
    )


def resolve_card(card: ModelCard, scenes: Sequence[Scene], run: Path | str | None = None) -> ModelCard:
    """Return `card` with the ids that its training data has among `scenes`.

    `run` is the model's directory, which supplies the recordings for a card of format 1.
    """
    recordings = card.recordings or (_recover_recordings(card, scenes, expand_user_path(run)) if run else ())
    index = RecordingIndex([recording.signature for recording in recordings])
    trained_ids = dict.fromkeys(card.trained_on)
    held_out_frames = dict.fromkeys(card.held_out_frames)
    trained_recording_ids = {scene.recording_id for scene in scenes if scene.id in trained_ids}
    within_recording = dict.fromkeys(card.within_recording)
    for scene in scenes:
        if not scene.origin:
            continue
        signature = scene.origin.recording
        candidates = [recordings[candidate_index] for candidate_index in index.find_candidates(signature)]
        matches = [
            candidate for candidate in candidates if _is_same_source_recording(candidate.signature, signature)
        ]
        if not matches and any(other.signature.id == signature.id for other in candidates):
            trained_ids.pop(scene.id, None)  # another recording with the same first sweep
        elif any(scene.origin.span not in match.held_out_spans for match in matches):
            trained_ids[scene.id] = None
            for match in matches:
                held_out_frames |= dict.fromkeys(
                    _rename_frames(card.held_out_frames, match.signature, signature)
                )
        elif matches or (scene.recording_id in trained_recording_ids and scene.id not in trained_ids):
            within_recording[scene.id] = None
    return structs.replace(
        card,
        recordings=tuple(recordings),
        trained_on=tuple(trained_ids),
        held_out_frames=tuple(held_out_frames),
        within_recording=tuple(within_recording),
    )


def _is_same_source_recording(trained: RecordingSignature, present: RecordingSignature) -> bool:
    if trained.simulation and trained.simulation == present.simulation:
        return True
    if is_same_recording(trained, present) or is_converted_recording(trained, present):
        return True
    # Within a project, edits preserve the id. Another log with an equal first sweep can share it.
    has_equal_start = trained.first_ranges_dm == present.first_ranges_dm
    return trained.id == present.id and not (
        has_equal_start and compare_sweeps(trained.sweeps, present.sweeps).is_different
    )


def _rename_frames(frames: Iterable[str], old: RecordingSignature, new: RecordingSignature) -> list[str]:
    """Return `frames` under the new recording name, which prefixes the frame ids of a user log."""
    if old.name == new.name:
        return []
    prefix = f"{old.name}/"
    return [f"{new.name}/{frame.removeprefix(prefix)}" for frame in frames if frame.startswith(prefix)]


def _recover_recordings(card: ModelCard, scenes: Sequence[Scene], run: Path) -> list[TrainedRecording]:
    """Look up the card's scene ids in the run's manifest and in the project that it was trained in."""
    signatures = list(
        {scene.recording_id: scene.origin.recording for scene in scenes if scene.origin}.values()
    )
    if not any(signature.sweeps or signature.simulation for signature in signatures):
        return []
    recordings = []
    trained_ids = set(card.trained_on)
    with suppress(UserError):  # the run may have been copied without its labels
        manifest = (
            read_radar_manifest(run / WINDOWS)
            if card.is_scene_model
            else read_manifest(run / SNAPSHOT_DIRECTORY)
        )
        recordings += [
            TrainedRecording(RecordingSignature(scene.id, scene.name, simulation=scene.name))
            for scene in manifest.scenes["train"]
            if manifest.simulated and scene.name.startswith("sim-")
        ]
    with suppress(UserError):  # the project may be on another machine
        if project := find_run_project(run, _read_recorded_project(run)):
            registry = load_registry(project, DatasetSignature(project, logs.KIND, "", signatures))
            for present_index, stored_index in match_recordings(registry.signatures, signatures).items():
                entry = registry.recordings[stored_index]
                held_out = [scene for scene in entry.scenes if scene.id not in trained_ids]
                if len(held_out) < len(entry.scenes):
                    spans = tuple((scene.first_frame, scene.last_frame) for scene in held_out)
                    signature = structs.replace(signatures[present_index], name=entry.signature.name)
                    recordings.append(TrainedRecording(signature, spans))
    return recordings


class _JobProject(Struct):
    """The one field of a run's `job.json` that is needed here; `core.jobs` is a higher layer."""

    project: str | None = None


def _read_recorded_project(run: Path) -> str | None:
    """Return the project directory that the run was started in. Raise `UserError` without a job file."""
    return read_document(run / _JOB_FILE, _JobProject, sys.maxsize, "Copy the run directory again.").project
