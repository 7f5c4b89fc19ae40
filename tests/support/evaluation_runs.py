"""Evaluation runs with errors that the test specifies, from a stub model or from imported predictions."""

import csv

from support.data import read_stored_rows

from dopplerlens.core.evaluation.requests import Request
from dopplerlens.core.labels.records import Label
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.questions.records import Answer
from dopplerlens.training.evaluating import evaluate_model


def list_kept_labels(project):
    stores = (project.label(LabelSettings(source=source)) for source in ("radar", "boxes"))
    return [label for store in stores for row in read_stored_rows(store) if (label := Label(*row)).kept]


class ErrorInjectingModel:
    """Predicts the label's velocity plus `error(label)` m/s, and abstains where that is None."""

    def __init__(self, project, error):
        self._labels = {(label.frame, label.u, label.v): label for label in list_kept_labels(project)}
        self._error = error

    def answer(self, questions):
        return [
            self._predict_with_error(self._labels[question.frame, question.u, question.v])
            for question in questions
        ]

    def _predict_with_error(self, label):
        if (error_mps := self._error(label)) is None:
            return Answer("error-injecting")
        ground_mps = label.radial_ground_mps + error_mps
        is_moving = (label.motion == "moving") != (abs(error_mps) > 1)
        return Answer(
            "error-injecting",
            "moving" if is_moving else "stationary",
            ground_mps,
            label.radial_relative_mps + error_mps,
            label.ego_speed_mps + 0.5,
            0.8 if is_moving else 0.2,
            (ground_mps - 1.5, ground_mps + 1.5),
        )


def create_run_with_errors(project, name, error, **request):
    run = project.folder / "runs" / name
    evaluate_model(
        project, Request(name, **{"split": ("all",)} | request), run, ErrorInjectingModel(project, error)
    )
    return run


def compute_mover_error(label):
    """Return an error in m/s: above 2 and growing with depth for a moving label, otherwise 0.25."""
    return 2 + label.depth_m / 100 if label.motion == "moving" else 0.25


def create_imported_run(project, run_directory, is_wrong, name="guesses", source="radar"):
    """Evaluate predictions that equal the kept labels, plus 5 m/s where `is_wrong(label)`.

    Return `run_directory`.
    """
    labels = [Label(*row) for row in read_stored_rows(project.label(LabelSettings(source=source)))]
    with (predictions_path := run_directory.with_suffix(".csv")).open("w", newline="") as file:
        rows = (
            (label.id, label.motion, label.radial_ground_mps + 5 * is_wrong(label))
            for label in labels
            if label.kept
        )
        csv.writer(file).writerows([("id", "motion", "radial_ground_mps"), *rows])
    evaluate_model(
        project,
        Request(name, ("all",), predictions=str(predictions_path), trained_on=("none",)),
        run_directory,
    )
    return run_directory


def is_moving_label(label):
    return label.motion == "moving"
