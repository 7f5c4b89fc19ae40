"""Follows the pinned object through its scene: its shape in the current frame, and its motion by source."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from PySide6.QtCore import QObject, QPointF, Signal

from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.inference import InferenceController
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.selection import Selection
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.tasks import Task
from dopplerlens.app.rendering.objects import ObjectShape, build_box_shapes, build_track_shapes
from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import Frame, SceneData
from dopplerlens.core.evaluation.model_proposals import build_pixel_answer
from dopplerlens.core.geometry.boxes import Boxes
from dopplerlens.core.geometry.velocity import MOTION_NAMES
from dopplerlens.core.labels.frames import LabelledFrame, classify_box_motion, compute_box_radial_velocities
from dopplerlens.core.questions.clip import question_at
from dopplerlens.core.questions.radar_answers import compute_velocity_std_mps
from dopplerlens.core.questions.records import Answer, Question, round_speed
from dopplerlens.core.radar.tracks import TRACK_CACHE
from dopplerlens.core.utils.arrays import Floats

ANNOTATION_PREFIX = "box:"  # of a pinned id that names an annotation, for an object without a radar track
_MAX_MATCH_DISTANCE_M = 1.0  # from a track's centre to the footprint of its annotation
_TRAIL_DURATION_S = 5.0


class ObjectHistory(NamedTuple):
    """One object in every frame of its scene."""

    answers: dict[str, dict[int, Answer]]  # by source, then by the index of each frame that has one
    bottoms_m: Floats  # (frames, 3) world position on the road; NaN where the object is absent
    annotation_track: str | None


class PinnedObjectController(QObject):
    """Pins the object of each pixel query, and loads the history of `selection.pinned_track`."""

    changed = Signal()  # `shape` or `answers_by_source`, so at every frame
    history_changed = Signal()

    def __init__(
        self,
        session: Session,
        options: Options,
        selection: Selection,
        frames: Frames,
        inference: InferenceController,
    ) -> None:
        super().__init__(session)
        self._session = session
        self._options = options
        self._selection = selection
        self._frames = frames
        self._inference = inference
        self.shape: ObjectShape | None = None  # None if the object is absent from the current frame
        self.name = ""  # as of the last frame that had the object
        self.history: ObjectHistory | None = None
        self._history_key: object = None
        self._history_task: Task | None = None
        self._pinning_question: Question | None = None  # the last query that chose the pinned object
        self._model_query: Future[list[Answer]] | None = None
        selection.pin_changed.connect(self._follow_object)
        frames.changed.connect(self._follow_object)
        inference.answers_changed.connect(self._on_answers_changed)
        inference.model_changed.connect(self._clear_model_answers)
        for signal in (inference.motion_maps.changed, inference.scene_predictions.changed):
            signal.connect(self._query_model)

    @property
    def answers_by_source(self) -> dict[str, Answer]:
        """The answers at the query pixel, or without a query those for the pinned object."""
        if self._inference.question or not (self.history and self._frames.current):
            return self._inference.answers_by_source
        index = self._frames.current.labelled.frame.index
        return {
            source: answers[index] for source, answers in self.history.answers.items() if index in answers
        }

    @property
    def label_tracks(self) -> set[str]:
        """The values of `Label.track` that belong to the pinned object."""
        tracks = [self.shape and self.shape.track, self.history and self.history.annotation_track]
        return set(filter(None, tracks))

    def get_trail_m(self) -> Floats:
        """Return the (N, 3) world positions of the last seconds, up to the current frame."""
        if not (self.history and self._frames.current):
            return np.zeros((0, 3))
        labelled = self._frames.current.labelled
        frames, stop_index = labelled.scene_data.frames, labelled.frame.index + 1
        start_us = labelled.frame.timestamp_us - _TRAIL_DURATION_S * 1e6
        start_index = bisect_left(frames, start_us, key=lambda frame: frame.timestamp_us)
        return self.history.bottoms_m[start_index:stop_index]

    def _on_answers_changed(self) -> None:
        question, current_frame = self._inference.question, self._frames.current
        if question is None or current_frame is None:
            return
        if question is not self._pinning_question and not current_frame.is_provisional:
            self._pinning_question = question
            self._selection.pin_track(self._find_queried_track(current_frame.labelled, question))
        if self._inference.answer and question is self._pinning_question:
            self._store_model_answer(self.history, current_frame.labelled.frame.index, self._inference.answer)

    def _find_queried_track(self, labelled: LabelledFrame, question: Question) -> str | None:
        answers = self._inference.answers_by_source
        if (radar_answer := answers.get("radar")) and radar_answer.track:
            return radar_answer.track
        point = QPointF(question.u, question.v)
        for shape in self._frames.object_layer.shapes:  # the radar gives no answer for a rejected object
            if shape.image.is_closed and shape.image.outline.contains(point):
                return shape.track
        box_answer = answers.get("box")
        return f"{ANNOTATION_PREFIX}{box_answer.track}" if box_answer and box_answer.track else None

    def _follow_object(self) -> None:
        track, current_frame = self._selection.pinned_track, self._frames.current
        if track is None and self._history_key is None:
            return
        self.shape = None
        history_key = None
        if track and current_frame and not current_frame.is_provisional and self._session.project:
            labelled = current_frame.labelled
            history_key = (track, labelled.scene_data.scene, labelled.radar_records[0].sensor)
            if labelled.scene_data.scene == (self._frames.location and self._frames.location.scene):
                self.shape = self._find_shape(labelled, track)
        if history_key != self._history_key:
            self._history_key = history_key
            self.name = f"Object #{track}" if track else ""
            self._load_history(track if history_key else None)
        if self.shape:
            self.name = self.shape.name
        self._query_model()
        self.changed.emit()

    def _find_shape(self, labelled: LabelledFrame, track: str) -> ObjectShape | None:
        shapes = [shape for shape in self._frames.object_layer.shapes if shape.track == track]
        if not shapes and labelled.objects and track.isdecimal():
            rows = labelled.objects.find_rows(np.array([int(track)]))
            shapes = build_track_shapes(labelled, rows[rows >= 0])
        elif labelled.boxes and (annotation := track.removeprefix(ANNOTATION_PREFIX)) != track:
            indices = np.flatnonzero(np.array(labelled.boxes.tracks) == annotation)
            shapes = build_box_shapes(labelled, labelled.boxes, indices, np.full(len(indices), np.nan))
        return shapes[0] if shapes else None

    def _load_history(self, track: str | None) -> None:
        if self._history_task:
            self._history_task.cancelled = True
        self._set_history(None)
        if track and self._session.project and (current_frame := self._frames.current):
            labelled = current_frame.labelled
            dataset, radar = self._session.project.dataset, labelled.radar_records[0].sensor
            self._history_task = self._session.tasks.start_task(
                "Following the object",
                lambda _: build_object_history(dataset, labelled.scene_data, radar, track),
                self._set_history,
            )

    def _set_history(self, history: ObjectHistory | None) -> None:
        if history is not self.history:
            self.history = history
            self.history_changed.emit()
            self._on_answers_changed()
            self._query_model()
            self.changed.emit()

    def _query_model(self) -> None:
        """Ask the loaded model about the object in the current frame. Language models are too slow."""
        inference, history, current_frame = self._inference, self.history, self._frames.current
        if not (history and current_frame and self.shape and self.shape.pixel and inference.worker):
            return
        labelled = current_frame.labelled
        if labelled.frame.index in history.answers["model"] or inference.model_status != "ready":
            return
        store_answer = partial(self._store_model_answer, history, labelled.frame.index)
        question = question_at(
            labelled.scene_data, labelled.frame.id, labelled.shot, *self.shape.pixel, self._options.target
        )
        if inference.motion_maps.is_available:
            if motion_map := inference.motion_maps.current_map:
                store_answer(*motion_map.answer([question]))
        elif inference.scene_predictions.is_available:
            if prediction := inference.scene_predictions.current_prediction:
                store_answer(
                    build_pixel_answer(inference.model_name, prediction, labelled.shot, *self.shape.pixel)
                )
        elif not (inference.is_language_model or inference.question or self._model_query):
            future = self._model_query = inference.executor.submit(inference.worker.answer, [question])
            on_finished = partial(self._on_model_answered, future, inference.worker, store_answer)
            future.add_done_callback(lambda _: self._session.tasks.enqueue_call(on_finished))

    def _on_model_answered(
        self, future: Future[list[Answer]], worker: object, store_answer: Callable[[Answer], None]
    ) -> None:
        self._model_query = None
        if worker is self._inference.worker and not future.exception():  # a click reports any error
            store_answer(*future.result())
            self._query_model()  # the frame may have changed meanwhile

    def _store_model_answer(self, history: ObjectHistory | None, frame_index: int, answer: Answer) -> None:
        if history and history is self.history and history.answers["model"].get(frame_index) is not answer:
            history.answers["model"][frame_index] = answer
            self.history_changed.emit()
            self.changed.emit()

    def _clear_model_answers(self) -> None:
        if self.history:
            self.history.answers["model"].clear()
            self.history_changed.emit()
            self._query_model()
            self.changed.emit()


def build_object_history(dataset: Dataset, scene_data: SceneData, radar: str, track: str) -> ObjectHistory:
    """Return the history of a pinned `track`, with radial velocities as seen from `radar`."""
    answers: dict[str, dict[int, Answer]] = {"model": {}, "radar": {}, "box": {}}
    bottoms_m = np.full((len(scene_data.frames), 3), np.nan)
    match_counts = Counter([track.removeprefix(ANNOTATION_PREFIX)] * track.startswith(ANNOTATION_PREFIX))
    for frame, boxes, std_mps in _iter_track_boxes(dataset, scene_data, track):
        answers["radar"][frame.index] = _build_answer("radar", frame, radar, boxes, 0, std_mps)
        bottoms_m[frame.index] = _get_bottom_m(boxes, 0)
        if frame.boxes:
            distances_m = frame.boxes.compute_footprint_distances(boxes.centres_m)[:, 0]
            if distances_m.min() <= _MAX_MATCH_DISTANCE_M:
                match_counts[frame.boxes.tracks[distances_m.argmin()]] += 1
    annotation_track = max(match_counts, key=match_counts.__getitem__, default=None)
    for frame in scene_data.frames:
        if frame.boxes and annotation_track in frame.boxes.tracks:
            index = frame.boxes.tracks.index(annotation_track)
            answers["box"][frame.index] = _build_answer("box", frame, radar, frame.boxes, index)
            if not answers["radar"]:
                bottoms_m[frame.index] = _get_bottom_m(frame.boxes, index)
    return ObjectHistory(answers, bottoms_m, annotation_track)


def _iter_track_boxes(
    dataset: Dataset, scene_data: SceneData, track: str
) -> Iterator[tuple[Frame, Boxes, float]]:
    """Yield each frame that has the radar `track`, with its one box and the deviation of its velocity."""
    if not track.isdecimal():
        return
    scene_tracks = TRACK_CACHE.load_tracks(dataset, scene_data)
    object_tracks = replace(scene_tracks, states=scene_tracks.states[scene_tracks.states.track == int(track)])
    for frame in scene_data.frames:
        objects = object_tracks.sample_objects(frame)
        if len(objects.states.track):
            std_mps = float(compute_velocity_std_mps(objects.states)[0])
            yield frame, objects.build_boxes(np.zeros(1, int)), std_mps


def _get_bottom_m(boxes: Boxes, index: int) -> Floats:
    bottom_m: Floats = (
        boxes.centres_m[index] - boxes.world_from_box[index, :3, 2] * boxes.size_m[index, 2] / 2
    )
    return bottom_m


def _build_answer(
    source: str, frame: Frame, radar: str, boxes: Boxes, index: int, std_mps: float = np.nan
) -> Answer:
    """Return the motion of the centre of box `index`."""
    relative_mps = ground_mps = np.full(1, np.nan)
    if radar_record := frame.radar_records.get(radar):
        indices = np.array([index])
        relative_mps, ground_mps = compute_box_radial_velocities(
            radar_record, boxes.centres_m[indices], boxes, indices
        )
    return Answer(
        source,
        MOTION_NAMES[classify_box_motion(boxes)[0][index]],
        round_speed(ground_mps[0]),
        round_speed(relative_mps[0]),
        frame.ego_speed_mps if source == "radar" else None,
        speed_mps=round_speed(np.hypot(*boxes.velocity_mps[index, :2])),
        velocity_std_mps=round_speed(std_mps),
        track=boxes.tracks[index],
    )
