"""Inference in the model worker: pixel queries, cached velocity maps, probes and free-text prompts."""

from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Literal

from msgspec import structs
from PySide6.QtCore import QObject, QTimer, Signal

from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.scene_predictions import ScenePredictionCache
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.tasks import describe_error
from dopplerlens.app.gui.state.verdict_store import VerdictStore
from dopplerlens.core.datasets.records import CameraRecord, SceneData
from dopplerlens.core.evaluation.model_card import find_card
from dopplerlens.core.evaluation.model_proposals import build_pixel_answer
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.questions.clip import HISTORY_FRAMES, build_clip, question_at
from dopplerlens.core.questions.motion_map import MotionMap
from dopplerlens.core.questions.radar_answers import RADAR, get_radar_answer
from dopplerlens.core.questions.records import CAMERA, Answer, Question
from dopplerlens.core.questions.sensor_answers import build_probes, get_box_answer
from dopplerlens.training.worker import ModelCapability, ModelWorker, WorkerDiedError

_MAX_CACHED_MAPS = 200  # frames, at about 0.4 MB each
_MapKey = tuple[str, str]  # frame and camera

_WORKER_POLL_INTERVAL_MS = 500
_PREPARE_DELAY_MS = 300  # from a frame change until a language model preprocesses the clip

_PENDING_TEXT = "running…"


class MotionMapCache(QObject):
    changed = Signal()

    def __init__(self, session: Session, options: Options, frames: Frames, executor: Executor) -> None:
        super().__init__(session)
        self._session = session
        self._options = options
        self._frames = frames
        self._executor = executor
        self._worker: ModelWorker | None = None
        self._futures: OrderedDict[_MapKey, Future[MotionMap | None]] = OrderedDict()
        frames.location_changed.connect(self._request_maps)  # inference overlaps with the frame load
        frames.changed.connect(self._request_maps)
        session.project_closing.connect(self._clear_cache)

    @property
    def is_available(self) -> bool:
        return self._worker is not None

    @property
    def current_map(self) -> MotionMap | None:
        """The current frame's map, or None if it is pending or unavailable, or during a blind audit."""
        loaded = self._frames.current
        future = (
            self._futures.get((loaded.labelled.frame.id, loaded.labelled.shot.sensor)) if loaded else None
        )
        if future is None or self._options.is_blind or not future.done() or future.exception():
            return None  # a click queries the model directly, which reports any error
        return future.result()

    def set_worker(self, worker: ModelWorker | None) -> None:
        self._clear_cache()
        self._worker = worker
        self._request_maps()
        self.changed.emit()

    def _clear_cache(self) -> None:
        for future in self._futures.values():
            future.cancel()
        self._futures.clear()

    def _request_maps(self) -> None:
        """Request the maps of the current and next frames, and cancel the other queued requests."""
        location = self._frames.location
        current_frame = self._frames.current
        if (
            self._worker is None
            or location is None
            or current_frame is None
            or current_frame.labelled.scene_data.scene != location.scene
        ):
            return
        scene_data = current_frame.labelled.scene_data
        camera = location.camera
        frames = scene_data.frames[location.frame_index :][:2]
        camera_records = {
            (frame.id, camera): frame.camera_records[camera]
            for frame in frames
            if camera in frame.camera_records
        }
        for key, future in list(self._futures.items()):
            if future.cancel() or (future.done() and future.exception()):
                del self._futures[key]
        for key, camera_record in camera_records.items():
            if key not in self._futures:
                future = self._futures[key] = self._executor.submit(
                    partial(_predict_motion_map, self._worker, scene_data, camera_record)
                )
                future.add_done_callback(lambda _: self._session.tasks.enqueue_call(self.changed.emit))
            self._futures.move_to_end(key)
        while len(self._futures) > _MAX_CACHED_MAPS:
            self._futures.popitem(last=False)


def _predict_motion_map(
    worker: ModelWorker, scene_data: SceneData, camera_record: CameraRecord
) -> MotionMap | None:
    return worker.predict_motion_map(build_clip(scene_data, camera_record, HISTORY_FRAMES))


class InferenceController(QObject):
    """Manages the model worker, and answers pixel queries from the model, the radar and the boxes."""

    model_changed = Signal()
    answers_changed = Signal()

    def __init__(self, session: Session, options: Options, verdicts: VerdictStore, frames: Frames) -> None:
        super().__init__(session)
        self._session = session
        self._options = options
        self._verdicts = verdicts
        self._frames = frames
        self.model_name = RADAR
        self.model_status: Literal["loading", "ready", "dead"] = "ready"
        self.model_error = ""
        self.worker: ModelWorker | None = None
        self.is_language_model = False  # whether the model also generates text
        self.prepare_future: Future[None] | None = None
        self.objects_future: Future[None] | None = None
        self.question: Question | None = None
        self.reference_answers: list[Answer] = []  # the radar's and the box's
        self.answer: Answer | None = None  # the loaded model's
        self.error_message = ""
        self._pending_query: Future[list[Answer]] | None = None
        self.executor = ThreadPoolExecutor(1, "model")
        self.motion_maps = MotionMapCache(session, options, frames, self.executor)
        self.scene_predictions = ScenePredictionCache(session, options, frames, self.executor)
        self.scene_predictions.changed.connect(self._update_radar_model_answer)
        self._worker_poll_timer = QTimer(self, interval=_WORKER_POLL_INTERVAL_MS)
        self._worker_poll_timer.timeout.connect(self._poll_worker)
        self._prepare_timer = QTimer(self, interval=_PREPARE_DELAY_MS, singleShot=True)
        self._prepare_timer.timeout.connect(self._prepare_clip)
        frames.changed.connect(self._prepare_timer.start)
        frames.location_changed.connect(self.clear_query)
        frames.rows_changed.connect(self._update_reference_answers)
        options.changed.connect(self._on_options_changed)
        session.project_opened.connect(self._on_project_opened)

    @property
    def is_pending(self) -> bool:
        return self._pending_query is not None or self.scene_predictions.is_pending

    @property
    def answer_target(self) -> VelocityFrame:
        """The velocity frame in which the answers are shown. A model answers only in the requested one."""
        return self._frames.label_target if self.model_name == RADAR else self._options.target

    @property
    def answers_by_source(self) -> dict[str, Answer]:
        """The available answers to `question`, by "model", "radar" and "box"."""
        answers = zip(("model", "radar", "box"), (self.answer, *self.reference_answers), strict=False)
        return {source: answer for source, answer in answers if answer}

    def query_pixel(self, u: float, v: float) -> None:
        current_frame = self._frames.current
        if current_frame is None or not self._frames.is_ready or self._options.is_blind:
            return
        labelled = current_frame.labelled
        self._reset_query()
        self.question = question_at(
            labelled.scene_data, labelled.frame.id, labelled.shot, u, v, self._options.target
        )
        if motion_map := self.motion_maps.current_map:
            (self.answer,) = motion_map.answer([self.question])
        elif self.scene_predictions.is_available:
            self._update_radar_model_answer()
        elif self.worker and self.model_status != "dead":
            future = self._pending_query = self.executor.submit(self.worker.answer, [self.question])
            future.add_done_callback(
                lambda _: self._session.tasks.enqueue_call(partial(self._on_query_finished, future))
            )
        self._update_reference_answers()

    def clear_query(self) -> None:
        if self.question is not None:
            self._reset_query()
            self.answers_changed.emit()

    def load_model(self, name: str) -> None:
        """Load the model `name`, and repeat the current query with it."""
        question = self.question
        self._stop_worker()
        self.model_name = name = name.lower() if name.lower() in (RADAR, CAMERA) else name
        self.model_status = "ready"
        self.model_error = ""
        if name != RADAR and (name != CAMERA or self._session.project):  # else it loads with the project
            worker = self.worker = ModelWorker(name, self._session.project)
            self.model_status = "loading"
            future = self.executor.submit(_wait_for_model, worker)
            future.add_done_callback(
                lambda _: self._session.tasks.enqueue_call(partial(self._on_model_loaded, worker, future))
            )
        self.model_changed.emit()
        if question:
            self.query_pixel(question.u, question.v)

    def prefetch_objects(self) -> None:
        """Have the camera model fit the current frame's objects. The next query reports any error."""
        if self.objects_future:
            self.objects_future.cancel()
        if self.model_name == CAMERA and self.worker and (current_frame := self._frames.current):
            labelled = current_frame.labelled
            question = question_at(
                labelled.scene_data, labelled.frame.id, labelled.shot, 0, 0, self._options.target
            )
            self.objects_future = self.executor.submit(self.worker.prefetch_objects, question)

    def _on_project_opened(self) -> None:
        if self.model_name == CAMERA:  # its worker holds the project's mask cache
            self.load_model(CAMERA)
        elif self.worker:
            self.worker.set_project(self._session.project)

    def stop_inference(self) -> None:
        self._stop_worker()
        self.executor.shutdown(cancel_futures=True)

    def _update_radar_model_answer(self) -> None:
        if (question := self.question) and self.scene_predictions.is_available:
            prediction = self.scene_predictions.current_prediction
            pixel = (question.u, question.v)
            self.answer = prediction and build_pixel_answer(
                self.model_name, prediction, question.clip[-1], *pixel
            )
            self.answers_changed.emit()

    def _prepare_clip(self) -> None:
        """Have a language model preprocess the current clip. The next query reports any error."""
        current_frame = self._frames.current
        if self.prepare_future:
            self.prepare_future.cancel()
        if self.is_language_model and self.worker and current_frame and not self._options.is_blind:
            clip = build_clip(current_frame.labelled.scene_data, current_frame.labelled.shot, HISTORY_FRAMES)
            self.prepare_future = self.executor.submit(self.worker.prefetch_clip, clip, self._options.target)

    def _reset_query(self) -> None:
        if self._pending_query:
            self._pending_query.cancel()
        self.question = None
        self.reference_answers = []
        self.answer = None
        self.error_message = ""
        self._pending_query = None

    def _stop_worker(self) -> None:
        self._reset_query()
        self._worker_poll_timer.stop()
        self.motion_maps.set_worker(None)
        self.scene_predictions.set_worker(None)
        self.is_language_model = False
        if self.worker:
            self.worker.close()
        self.worker = None

    def _update_reference_answers(self) -> None:
        if self.question and self._frames.current:
            labelled = self._frames.current.labelled
            pixel = (self.question.u, self.question.v)
            verdicts = self._verdicts.get_active_verdicts(labelled.frame.id)
            self.reference_answers = [
                get_radar_answer(labelled, verdicts, *pixel, self.answer_target),
                get_box_answer(labelled, *pixel),
            ]
            self.answers_changed.emit()

    def _on_options_changed(self) -> None:
        if self._options.is_blind:
            self.clear_query()
        elif self.question and self.question.target != self._options.target:
            self.query_pixel(self.question.u, self.question.v)

    def _on_model_loaded(self, worker: ModelWorker, future: Future[tuple[ModelCapability, int]]) -> None:
        if worker is not self.worker:
            return
        if error := future.exception():
            self._on_worker_failed(describe_error(error))
            return
        self._session.preferences.add_recent("models", worker.name)
        self.model_status = "ready"
        self._worker_poll_timer.start()
        (capability, point_count) = future.result()
        question = self.question
        if capability == "scene":
            self._reset_query()  # a query during the load was submitted as if to an image model
            self.scene_predictions.set_worker(worker, point_count)
        if card := find_card(worker.name):  # it predicts only in the velocity frame it was trained on
            self._options.update_display(colour=card.target)
            self._options.set_target(card.target)
        if capability == "scene" and question:
            self.question = structs.replace(question, target=self._options.target)
            self._update_reference_answers()
        self.motion_maps.set_worker(worker if capability == "dense" else None)
        self.is_language_model = capability == "language"
        self._prepare_clip()
        self.model_changed.emit()

    def _on_query_finished(self, future: Future[list[Answer]]) -> None:
        if future is not self._pending_query:  # superseded by another query
            return
        self._pending_query = None
        error = future.exception()
        if isinstance(error, WorkerDiedError):
            self._on_worker_failed(str(error))
        elif error:
            self.error_message = describe_error(error)
        else:
            (self.answer,) = future.result()
        self.answers_changed.emit()

    def _poll_worker(self) -> None:
        if self.worker and (message := self.worker.get_exit_reason()):
            self._on_worker_failed(message)

    def _on_worker_failed(self, message: str) -> None:
        self._worker_poll_timer.stop()
        if self.model_status != "dead":
            self.model_status = "dead"
            self.model_error = message
            self.scene_predictions.set_worker(None)
            self._session.report_error(message)
            self.model_changed.emit()


def _wait_for_model(worker: ModelWorker) -> tuple[ModelCapability, int]:
    """Wait for the model to load, and return its capability and its maximum points per sweep.

    The point count is 0 except for a radar model.
    """
    capability = worker.wait_until_loaded()
    return capability, worker.get_max_point_count() if capability == "scene" else 0


class FollowUpController(QObject):
    """Runs motion probes and free-text prompts on the current query."""

    changed = Signal()

    def __init__(self, session: Session, frames: Frames, inference: InferenceController) -> None:
        super().__init__(session)
        self._session = session
        self._frames = frames
        self._inference = inference
        self.replies: dict[str, str] = {}  # by prompt or probe title
        self._question: Question | None = None
        self._pending_replies: dict[str, Future[str]] = {}
        inference.answers_changed.connect(self._drop_stale_replies)
        inference.model_changed.connect(self._drop_stale_replies)

    def run_probes(self) -> None:
        question = self._inference.question
        worker = self._inference.worker
        current_frame = self._frames.current
        if not (question and worker and current_frame):
            self._session.show_message("Load a model and click a pixel first.")
            return
        if self._inference.scene_predictions.is_available:
            self._session.show_message("The probes perturb the images, which this model does not use.")
            return
        for name, expected, perturbed_question in build_probes(current_frame.labelled.scene_data, question):
            self._submit_request(
                f"{name.capitalize()}; expect: {expected}",
                partial(_run_probe, worker, perturbed_question, self._inference.answer),
            )

    def send_prompt(self, text: str) -> None:
        question = self._inference.question
        worker = self._inference.worker
        if question and worker and text.strip():
            self._submit_request(
                text.strip(), lambda: worker.generate_pixel_response(question, text.strip()).reply
            )

    def _submit_request(self, title: str, get_reply: Callable[[], str]) -> None:
        self._question = self._inference.question
        self.replies[title] = _PENDING_TEXT
        future = self._pending_replies[title] = self._inference.executor.submit(get_reply)
        future.add_done_callback(
            lambda _: self._session.tasks.enqueue_call(partial(self._on_request_finished, title, future))
        )
        self.changed.emit()

    def _on_request_finished(self, title: str, future: Future[str]) -> None:
        if self._pending_replies.get(title) is future:  # otherwise the query has changed
            error = self._pending_replies.pop(title).exception()
            self.replies[title] = describe_error(error) if error else future.result()
            self.changed.emit()

    def _drop_stale_replies(self) -> None:
        if self._question is not self._inference.question:
            for future in self._pending_replies.values():
                future.cancel()
            self._question = None
            self._pending_replies = {}
            self.replies = {}
            self.changed.emit()


def _run_probe(worker: ModelWorker, question: Question, baseline_answer: Answer | None) -> str:
    """Return the formatted answer to `question`, marked if it equals `baseline_answer`."""
    text = worker.answer([question])[0].format_brief(question.target)
    return text + " (unchanged)" * bool(
        baseline_answer and text == baseline_answer.format_brief(question.target)
    )
