"""A radar model's predictions per frame: the direct path is prefetched, the language path runs on pause."""

from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import partial

from PySide6.QtCore import QObject, QTimer, Signal

from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.loader import LoadedFrame
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.tasks import describe_error
from dopplerlens.core.evaluation.model_card import ModelCard, find_card
from dopplerlens.core.evaluation.model_proposals import WindowPrediction, build_model_origin, predict_window
from dopplerlens.core.radar.associations import CLUSTERING_BASELINE, ProposalSource
from dopplerlens.core.radar.proposer import RadarWindow
from dopplerlens.core.scenes.ontology import AnswerValue
from dopplerlens.core.scenes.predictions import LANGUAGE
from dopplerlens.training.worker import ModelWorker

_LANGUAGE_DELAY_MS = 300
_MAX_CACHED_FRAMES = 16  # frames, each of which holds its whole sweep
_NO_LANGUAGE_MESSAGE = "This model has no language path."


@dataclass
class _FrameResult:
    """The outputs of both paths for one frame. A `str` value is an error message."""

    direct: WindowPrediction | str
    language: dict[str, AnswerValue] | str | None = None  # None until the language path has run


class ScenePredictionCache(QObject):
    changed = Signal()
    model_changed = Signal()

    def __init__(self, session: Session, options: Options, frames: Frames, executor: Executor) -> None:
        super().__init__(session)
        self._session = session
        self._options = options
        self._frames = frames
        self._executor = executor
        self._worker: ModelWorker | None = None
        self.card: ModelCard | None = None
        self._results: dict[str, _FrameResult] = {}  # by frame, the oldest first
        self._pending_request: Future[WindowPrediction] | None = None  # one at a time, to prevent a backlog
        self._is_playing = False
        self._has_language_path = True
        self._language_timer = QTimer(self, interval=_LANGUAGE_DELAY_MS, singleShot=True)
        self._language_timer.timeout.connect(self._request_next)
        frames.changed.connect(self._on_frame_changed)
        frames.loaded.connect(self._request_next)
        session.project_closing.connect(self._clear_cache)

    @property
    def is_available(self) -> bool:
        return self._worker is not None

    @property
    def proposal_source(self) -> ProposalSource | None:
        return build_model_origin(self._worker.name) if self._worker else None

    @property
    def current_prediction(self) -> WindowPrediction | None:
        result = self._get_current_result()
        return result.direct if result and isinstance(result.direct, WindowPrediction) else None

    @property
    def error_message(self) -> str:
        """The reason that the current frame has no prediction, or "" if there is no error."""
        if result := self._get_current_result():
            return result.direct if isinstance(result.direct, str) else ""
        radar_window = (
            self._frames.current.radar_window if self._frames.current else self._frames.error_message
        )
        return radar_window if isinstance(radar_window, str) else ""

    @property
    def is_pending(self) -> bool:
        return self.is_available and self.current_prediction is None and not self.error_message

    @property
    def language_answers(self) -> dict[str, AnswerValue] | str:
        """The language path's answers, or a message that says why they are unavailable."""
        if not self._has_language_path:
            return _NO_LANGUAGE_MESSAGE
        if (result := self._get_current_result()) and result.language is not None:
            return result.language
        return "Pause to run the language path." if self._is_playing else "Running the language path…"

    def set_worker(self, worker: ModelWorker | None, point_count: int = 0) -> None:
        if worker is self._worker:
            return
        was_proposal_source = self._options.centres == self.proposal_source
        self._clear_cache()
        self._worker = worker
        self.card = find_card(worker.name) if worker else None
        self._has_language_path = True
        self._options.use_centres(
            self.proposal_source or (CLUSTERING_BASELINE if was_proposal_source else self._options.centres),
            point_count,
        )
        self.model_changed.emit()
        self.changed.emit()

    def set_playing(self, is_playing: bool) -> None:
        self._is_playing = is_playing
        self._on_frame_changed()

    def _get_current_result(self) -> _FrameResult | None:
        current_frame = self._frames.current
        return (
            self._results.get(current_frame.labelled.frame.id)
            if current_frame and not self._options.is_blind
            else None
        )

    def _clear_cache(self) -> None:
        self._results = {}
        self._pending_request = None

    def _on_frame_changed(self) -> None:
        if self._worker:
            self._language_timer.start()
            self._request_next()
            self.changed.emit()

    def _request_next(self) -> None:
        if (
            self._pending_request
            or self._options.is_blind
            or not (loaded_frames := self._frames.get_loaded_frames())
        ):
            return
        uncached_frames = [frame for frame in loaded_frames if frame.labelled.frame.id not in self._results]
        result = self._get_current_result()
        is_paused = not (self._is_playing or self._language_timer.isActive())
        if (
            is_paused
            and self._has_language_path
            and self.current_prediction
            and result
            and result.language is None
        ):
            self._submit_request(loaded_frames[0], with_language=True)
        elif loaded_frame := next(
            (frame for frame in uncached_frames if isinstance(frame.radar_window, RadarWindow)), None
        ):
            self._submit_request(loaded_frame, with_language=False)

    def _submit_request(self, loaded_frame: LoadedFrame, with_language: bool) -> None:
        if self._worker and isinstance(loaded_frame.radar_window, RadarWindow):
            future = self._executor.submit(
                predict_window, self._worker, self._worker.name, loaded_frame.radar_window, with_language
            )
            self._pending_request = future
            callback = partial(
                self._on_request_finished, future, loaded_frame.labelled.frame.id, with_language
            )
            future.add_done_callback(lambda _: self._session.tasks.enqueue_call(callback))

    def _on_request_finished(
        self, future: Future[WindowPrediction], frame_id: str, with_language: bool
    ) -> None:
        if future is not self._pending_request:  # requested for a previous model or dataset
            return
        self._pending_request = None
        error = future.exception()
        if not with_language:
            self._results[frame_id] = _FrameResult(describe_error(error) if error else future.result())
        elif error:
            self._results[frame_id].language = describe_error(error)
        else:
            self._has_language_path = LANGUAGE in (answers := future.result().prediction.answers)
            self._results[frame_id].language = answers.get(LANGUAGE)
        loaded_ids = [frame.labelled.frame.id for frame in self._frames.get_loaded_frames()]
        for evicted_id in [frame for frame in self._results if frame not in loaded_ids][:-_MAX_CACHED_FRAMES]:
            del self._results[evicted_id]
        self._request_next()
        if self._frames.current and self._frames.current.labelled.frame.id == frame_id:
            self.changed.emit()
