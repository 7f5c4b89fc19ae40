"""Run a model in a worker process, so that a crash or memory exhaustion cannot terminate the GUI.

This module is both the client and the worker. They exchange pickles over private pipes; no user file is ever
unpickled.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from operator import methodcaller
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Literal, cast

from msgspec import structs

from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.evaluation.model_card import find_card
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.masks.cache import MaskCache
from dopplerlens.core.project import Project
from dopplerlens.core.questions.motion_map import DenseModel, MotionMap
from dopplerlens.core.questions.records import Answer, LanguageModel, PromptResponse, Question
from dopplerlens.core.radar.sweeps import SweepInput
from dopplerlens.core.scenes.predictions import SceneModel, ScenePrediction
from dopplerlens.core.utils.errors import ModelError, UserError
from dopplerlens.training import disable_openmp_spinning


class WorkerDiedError(ModelError):
    """The worker process has exited, and a new `ModelWorker` is needed."""


ModelCapability = Literal["dense", "language", "scene"] | None  # the protocol that the model implements
_SIGKILL_EXIT_CODE = -9
_RADAR_ONLY_MESSAGE = (
    "This model reads radar sweeps, not images. Ask it in the window, or with `dopplerlens query`."
)


class ModelWorker:
    """A `Model` or `SceneModel` in another process. Its calls block, and `close` may come from any thread."""

    def __init__(self, name: str, project: Project | None = None) -> None:
        """Start loading `name`. `project` has the queried data, and the masks of a built-in model."""
        self._project = project
        self.name = name
        self._request_lock = threading.Lock()
        self._stderr_file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the worker
        arguments = [os.path.expanduser(name), *([str(project.masks.directory)] if project else [])]  # noqa: PTH111 - may be a hub name
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr_file,
        )
        weakref.finalize(self, _kill_process, self._process, self._stderr_file)

    @property
    def pid(self) -> int:
        return self._process.pid

    def wait_until_loaded(self) -> ModelCapability:
        """Block until the model is loaded, and return the protocol that it implements."""
        return cast(ModelCapability, self._call_worker(None))

    def prefetch_clip(self, clip: Sequence[CameraRecord], target: VelocityFrame) -> None:
        self._call_worker(methodcaller("prefetch_clip", clip, target))

    def generate_pixel_response(self, question: Question, text: str) -> PromptResponse:
        return cast(
            PromptResponse, self._call_worker(methodcaller("generate_pixel_response", question, text))
        )

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        if self.wait_until_loaded() == "scene":
            raise ModelError(_RADAR_ONLY_MESSAGE)
        answers = cast(list[Answer], self._call_worker(methodcaller("answer", list(questions))))
        return answers if self._has_valid_intervals() else [answer.drop_intervals() for answer in answers]

    def predict_motion_map(self, clip: Sequence[CameraRecord]) -> MotionMap | None:
        motion_map = cast(MotionMap | None, self._call_worker(methodcaller("predict_motion_map", clip)))
        if motion_map and not self._has_valid_intervals():
            return structs.replace(motion_map, has_intervals=False)
        return motion_map

    def set_project(self, project: Project | None) -> None:
        self._project = project

    def _has_valid_intervals(self) -> bool:
        """Return whether the project's data is of the domain on which the model's intervals were fitted."""
        card = find_card(self.name)
        return not (card and self._project) or card.is_in_domain(self._project.dataset)

    def segment_image(self, camera_record: CameraRecord) -> bool:
        return cast(bool, self._call_worker(methodcaller("segment_image", camera_record)))

    def prefetch_objects(self, question: Question) -> None:
        self._call_worker(methodcaller("prefetch_objects", question))

    def get_max_point_count(self) -> int:
        return cast(int, self._call_worker(methodcaller("get_max_point_count")))

    def predict_scene(
        self, sweeps: Sequence[SweepInput], period_mps: float | None, language: bool = True
    ) -> ScenePrediction:
        return cast(
            ScenePrediction,
            self._call_worker(methodcaller("predict_scene", list(sweeps), period_mps, language)),
        )

    def _call_worker(self, request: methodcaller | None) -> object:
        """Return `request(model)` from the worker, or its capability for None. Re-raise its `UserError`."""
        assert self._process.stdin and self._process.stdout
        with self._request_lock:
            with suppress(OSError):  # a worker that could not load has already written its error to the pipe
                _send_message(request, self._process.stdin)
            try:
                reply = pickle.load(self._process.stdout)
            except (EOFError, pickle.UnpicklingError):
                self._process.wait()
                raise WorkerDiedError(self.get_exit_reason()) from None
        if isinstance(reply, UserError):
            raise reply
        return reply

    def get_exit_reason(self) -> str | None:
        """Return why the worker process exited, or None while it is running."""
        exit_code = self._process.poll()
        if exit_code is None:
            return None
        self._stderr_file.seek(0)
        last_line = (self._stderr_file.read().decode(errors="replace").strip().splitlines() or [""])[-1][:300]
        cause = (
            "was killed, perhaps for lack of memory"
            if exit_code == _SIGKILL_EXIT_CODE
            else f"exited with code {exit_code}: {last_line}"
        )
        return f"The model's process {cause}."

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def _kill_process(process: subprocess.Popen[bytes], stderr_file: IO[bytes]) -> None:
    with suppress(OSError), stderr_file, process:  # leaving the block closes the pipes
        process.kill()


def _send_message(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _serve_requests(name: str, mask_directory: str | None = None) -> None:
    reply_pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # redirect stdout to stderr, so that library output cannot corrupt the reply pipe
    requests: SimpleQueue[methodcaller | None] = SimpleQueue()

    def read_requests() -> None:
        with suppress(EOFError, pickle.UnpicklingError), os.fdopen(os.dup(0), "rb") as pipe:
            while True:
                requests.put(pickle.load(pipe))
        os._exit(0)  # the parent closed the pipe: exit even during a download or an inference

    threading.Thread(target=read_requests, daemon=True).start()
    disable_openmp_spinning()
    from dopplerlens.training.runs import load_network

    try:
        model = load_network(name, masks=MaskCache(Path(mask_directory)) if mask_directory else None)
    except UserError as error:
        _send_message(error, reply_pipe)
        return
    protocols = {"scene": SceneModel, "dense": DenseModel, "language": LanguageModel}
    capability = next((key for key, protocol in protocols.items() if isinstance(model, protocol)), None)
    while True:
        try:
            request = requests.get()
            _send_message(request(model) if request else capability, reply_pipe)
        except UserError as error:
            _send_message(error, reply_pipe)


if __name__ == "__main__":
    _serve_requests(*sys.argv[1:])
