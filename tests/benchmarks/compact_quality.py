"""Score a trained run on held-out scenes, then again with each clip replaced by one repeated frame."""

import argparse
import tempfile
from pathlib import Path

from msgspec import structs

from dopplerlens.core import open_project
from dopplerlens.core.evaluation.requests import Request
from dopplerlens.core.evaluation.text import summarize_scores
from dopplerlens.core.questions.sensor_answers import repeat_last_image
from dopplerlens.training.evaluating import evaluate_model
from dopplerlens.training.runs import load_network


class RepeatedFrameModel:
    """Wraps a model, and replaces each image of a clip with the last, keeping the timestamps."""

    def __init__(self, model):
        self.model = model

    def answer(self, questions):
        static_clip = repeat_last_image(questions[0]).clip  # Each evaluation batch covers one frame.
        return self.model.answer([structs.replace(question, clip=static_clip) for question in questions])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as project_directory:
        project = open_project(arguments.data, project_directory)
        request = Request(arguments.run, ("all",))
        print(*summarize_scores(evaluate_model(project, request)), sep="\n")
        print("\nWith one frame repeated:")
        print(
            *summarize_scores(
                evaluate_model(project, request, answerer=RepeatedFrameModel(load_network(arguments.run)))
            ),
            sep="\n",
        )
