from functools import partial

import pytest
from msgspec import structs
from support.data import read_stored_rows

from dopplerlens.core import LabelSettings, open_project
from dopplerlens.core.labels.records import Label
from dopplerlens.core.questions.records import Answer


class Oracle:
    """Model stub that predicts each label's values plus a known error."""

    def __init__(self, labels, error_mps=1.0, **fields):
        self.labels = labels
        self.recorded_requests = []
        self._fields = fields
        self._error_mps = error_mps

    def answer(self, questions):
        assert len({question.clip for question in questions}) == 1
        return [self._predict_answer(question) for question in questions]

    def _predict_answer(self, question):
        self.recorded_requests.append(label := self.labels[question.frame, question.u, question.v])
        radial_mps = getattr(label, name := f"radial_{question.target}_mps") + self._error_mps
        answer = Answer("oracle", label.motion, ego_speed_mps=label.ego_speed_mps + 2 * self._error_mps)
        interval = (radial_mps - 2, radial_mps + 2)
        return structs.replace(answer, **{name: radial_mps}, radial_interval_mps=interval, **self._fields)


@pytest.fixture(scope="session")
def oracle(simulated, tmp_path_factory):
    project = open_project(simulated, tmp_path_factory.mktemp("oracle"))
    stores = (project.label(LabelSettings(source=source)) for source in ("radar", "boxes"))
    labels = (Label(*row) for store in stores for row in read_stored_rows(store))
    return partial(Oracle, {(label.frame, label.u, label.v): label for label in labels if label.kept})
