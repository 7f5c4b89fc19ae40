"""Score a STAR-VLM run against its untuned base model, with the same prompts and questions."""

import argparse
import tempfile
from pathlib import Path

from dopplerlens.core import open_project
from dopplerlens.core.evaluation.requests import Request
from dopplerlens.core.evaluation.text import format_comparison
from dopplerlens.core.questions.prompts import find_prompt_config
from dopplerlens.training.evaluating import evaluate_model
from dopplerlens.training.recipes import read_recipe
from dopplerlens.training.star.inference import load_language_model

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Scenes that the run did not train on")
    parser.add_argument("run", type=Path)
    parser.add_argument("--questions", type=int, default=100)
    arguments = parser.parse_args()
    base = load_language_model(
        read_recipe(arguments.run).base, prompt_config=find_prompt_config(arguments.run)
    )
    with tempfile.TemporaryDirectory() as project_directory:
        project = open_project(arguments.data, project_directory)
        request = Request(str(arguments.run), ("all",), max_questions=arguments.questions)
        scores = {
            "tuned": evaluate_model(project, request),
            "untuned": evaluate_model(project, request, answerer=base),
        }
    print(*format_comparison(scores), sep="\n")
