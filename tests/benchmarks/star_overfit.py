"""Overfit SmolVLM from the GUI on questions that differ only in their arrows, then shift the arrows."""

import argparse
import os
import tempfile
from pathlib import Path

from msgspec import structs
from PySide6.QtWidgets import QApplication
from support.driver import GuiDriver
from support.star import SMOLVLM

from dopplerlens.app.gui.launch import apply_theme, show_window
from dopplerlens.core.jobs import control
from dopplerlens.core.snapshots.pixel_snapshot import open_label_snapshot
from dopplerlens.training.runs import load_network
from dopplerlens.training.star.examples import ExampleSampler

EXAMPLE_COUNT = 4
SHIFTS_PX = ((0, 0), (4, 0), (-3, -3), (0, 12))

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--model", default=SMOLVLM, help="The base model")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["DOPPLERLENS_HOME"]:
        application = QApplication([])
        apply_theme(application)
        gui = GuiDriver(show_window(arguments.data))
        gui.press_keys("Ctrl+T")
        dialog = gui.dialog
        dialog.model.setCurrentIndex(1)
        dialog.recipe.setCurrentText("cpu")
        dialog.steps.setValue(arguments.steps)
        dialog.overrides_edit.setText(
            f"base='{arguments.model}' "
            f"memorise={EXAMPLE_COUNT} marker=arrow tasks=radial scored=2 checkpoint_every={arguments.steps}"
        )
        dialog.train_on.setText("scene-0061")
        dialog.hold_out.setCurrentIndex(2)
        dialog.run_directory_edit.setText(str(arguments.run.absolute()))
        print(dialog.command_text)
        gui.click(dialog.start_button)
        gui.close()
        print(control.wait_for_job(arguments.run).state)
    examples = ExampleSampler(
        open_label_snapshot(arguments.run / "labels"), "train", ["radial"], 2
    ).select_fixed_examples(EXAMPLE_COUNT)
    model = load_network(str(arguments.run))
    print(
        "training targets:",
        [(round(example.question.u), round(example.question.v), example.answer) for example in examples],
    )
    for shift_u, shift_v in SHIFTS_PX:
        shifted_questions = [
            structs.replace(question, u=question.u + shift_u, v=question.v + shift_v)
            for question, _, _ in examples
        ]
        answers = model.answer(shifted_questions)
        assert len({answer.exchanges[0].prompt for answer in answers}) == 1
        print(
            f"arrows moved by ({shift_u}, {shift_v}):",
            [answer.exchanges[0].reply for answer in answers],
            flush=True,
        )
