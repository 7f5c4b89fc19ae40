"""Resolve a model name to a `Model`."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby

import numpy as np

from dopplerlens.core.labels.frames import label_frame
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.project import Project
from dopplerlens.core.questions.radar_answers import RADAR, get_radar_answers
from dopplerlens.core.questions.records import Answer, Model, Question
from dopplerlens.training.worker import ModelWorker


class RadarModel:
    """A `Model` that answers from the project's radar tracks and active verdicts."""

    def __init__(self, project: Project, settings: LabelSettings) -> None:
        self._project = project
        self._settings = settings
        self._get_scene_data = lru_cache(1)(lambda scene: next(project.dataset.drives([scene])))

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        dataset = self._project.dataset
        answers = []
        for (frame, camera, target), frame_questions in groupby(
            questions, lambda question: (question.frame, question.clip[-1].sensor, question.target)
        ):
            scene, index = dataset.find_frame(frame)
            scene_data = self._get_scene_data(scene)
            labelled_frame = label_frame(
                dataset, scene_data, scene_data.frames[index], camera, self._settings, "always"
            )
            verdicts = self._project.verdicts.get_active_verdicts([frame])
            uv = np.array([(question.u, question.v) for question in frame_questions], float)
            answers += get_radar_answers(labelled_frame, verdicts, uv, target)
        return answers


def load_model(name: str, project: Project, settings: LabelSettings | None = None) -> Model:
    """Load `name`: a run directory, a Hugging Face name or directory, `radar` or `camera`.

    `radar` computes labels with `settings`, by default the project's.
    """
    if name.lower() == RADAR:
        return RadarModel(project, settings or project.label_settings)
    return ModelWorker(name, project)
