"""Query any model for a table of pixels, and a radar model for a frame."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import batched
from pathlib import Path

from dopplerlens.core.datasets.records import Frame, SceneData
from dopplerlens.core.evaluation.model_card import find_card
from dopplerlens.core.evaluation.model_proposals import (
    WindowPrediction,
    build_pixel_answer,
    list_model_caveats,
    predict_window,
)
from dopplerlens.core.exports.answer_table import read_pixel_rows, write_answer_table
from dopplerlens.core.exports.export import check_output_file
from dopplerlens.core.exports.manifest import Manifest
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.labels.settings import LabelSettings, get_filter_name, select_sensors
from dopplerlens.core.project import Project
from dopplerlens.core.questions.records import Answer, Model, Question
from dopplerlens.core.radar.proposer import Proposer
from dopplerlens.core.radar.scene_returns import get_sweep_key
from dopplerlens.core.radar.tracks import TRACK_CACHE
from dopplerlens.core.utils.database import get_table_format
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import expand_user_path
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.training.models import RadarModel, load_model
from dopplerlens.training.worker import ModelWorker

_QUESTIONS_PER_CALL = 4096
_LANGUAGE_QUESTIONS_PER_CALL = 32  # each answer of a vision-language model carries its own images


def query_pixels(
    project: Project,
    pixels: Path | str,
    out: Path | str,
    model: str = "radar",
    *,
    camera: str | None = None,
    target: VelocityFrame = "ground",
    settings: LabelSettings | None = None,
    progress: Progress = ignore_progress,
) -> Manifest:
    """Answer the table `pixels`, of `id, frame, u, v`, into the table `out`, and return its manifest.

    `model` is a name for `load_model`. `camera` applies to the rows without a `camera` cell.
    """
    dataset = project.dataset
    pixels_path = expand_user_path(pixels)
    settings = settings or project.label_settings
    get_table_format(output_path := project.check_output_location(out))
    check_output_file(output_path)
    if output_path.resolve() == pixels_path.resolve():
        raise UserError(f"{output_path} is the table of pixels. Choose another name for the answers.")
    project.checked_output(output_path)
    cameras = (
        select_sensors([camera], dataset.cameras, "camera") if camera else settings.resolve_cameras(dataset)
    )
    pixels_by_scene = read_pixel_rows(dataset, pixels_path, cameras[0], progress)

    with ExitStack() as stack:
        loaded_model = load_model(model, project, settings)
        manifest_fields = {"model": Path(model).name if Path(model).is_absolute() else model}
        if isinstance(loaded_model, ModelWorker):
            stack.callback(loaded_model.close)
        else:
            manifest_fields["filter"] = get_filter_name(settings.filter, project.filters)
        answer_frame = _FrameQuery(project, model, loaded_model).answer_questions
        return write_answer_table(
            dataset, pixels_by_scene, answer_frame, target, output_path, manifest_fields, progress
        )


class _FrameQuery:
    """Adapts each kind of model to `FrameAnswerer`."""

    def __init__(self, project: Project, name: str, model: Model) -> None:
        self._project = project
        self._name = name
        self._model = model
        self._capability = model.wait_until_loaded() if isinstance(model, ModelWorker) else None

    def answer_questions(
        self, scene_data: SceneData, frame: Frame, questions: Sequence[Question], warnings: list[str]
    ) -> Iterator[Answer]:
        camera_record = questions[0].clip[-1]
        if isinstance(self._model, ModelWorker) and self._capability == "scene":
            prediction, caveats = predict_frame(self._project, scene_data, frame, self._model, language=False)
            warnings += caveats
            for question in questions:
                yield build_pixel_answer(self._name, prediction, camera_record, question.u, question.v)
            return
        batch_size = _LANGUAGE_QUESTIONS_PER_CALL if self._capability == "language" else _QUESTIONS_PER_CALL
        for batch in batched(questions, batch_size):
            yield from self._model.answer(batch)
        if isinstance(self._model, RadarModel):
            warnings += self._list_sweep_errors(scene_data, frame, camera_record.sensor)

    def _list_sweep_errors(self, scene_data: SceneData, frame: Frame, camera: str) -> list[str]:
        """Return a message for each unreadable sweep of `frame` from a radar that faces `camera`."""
        dataset = self._project.dataset
        errors = TRACK_CACHE.load_tracks(dataset, scene_data).errors
        records = filter(None, map(frame.radar_records.get, dataset.get_facing_radars(camera)))
        return [str(errors[key]) for key in map(get_sweep_key, records) if key in errors]


def predict_frame(
    project: Project, scene_data: SceneData, frame: Frame, worker: ModelWorker, *, language: bool
) -> tuple[WindowPrediction, list[str]]:
    """Return a radar model's prediction for `frame`, and the warnings that apply to it."""
    proposer = Proposer(project.dataset)
    window = proposer.build_window(
        scene_data, proposer.get_primary_record(frame), worker.get_max_point_count()
    )
    prediction = predict_window(worker, worker.name, window, language)
    return prediction, list_model_caveats(find_card(worker.name), scene_data.scene, prediction.sweep_count)
