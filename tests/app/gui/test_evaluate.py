import json
import shlex

from support.driver import DEFAULT_LABEL_OPTIONS, wait_until
from support.scene_predictions import make_scene, make_scene_predictions, write_ablation_cell

from dopplerlens.app.cli.models import print_scores
from dopplerlens.app.gui.dialogs.evaluation import EvaluateDialog
from dopplerlens.app.gui.dialogs.scores import ScoresDialog
from dopplerlens.core.evaluation.ablation_report import write_audit
from dopplerlens.core.evaluation.scene_scoring import score_scenes
from dopplerlens.core.evaluation.scores import read_scores
from dopplerlens.core.exports.export import write_label_table
from dopplerlens.core.jobs.records import read_job
from dopplerlens.core.jobs.status import get_status


def test_predictions_are_scored_from_the_dialog_and_shown_beside_their_baselines(gui, project, tmp_path):
    launched_runs, sheet = [], tmp_path / "their answers.csv"
    dialog = EvaluateDialog(
        gui.window,
        gui.state.session,
        gui.state.options,
        gui.state.frames,
        gui.state.session.project,
        "radar",
        launched_runs.append,
    )
    dialog.open()
    gui.activate_top_window()
    gui.type_text("<b>theirs")
    dialog.predictions.setText(str(sheet))
    dialog.scenes.setCurrentText("all")
    command = dialog.command_text
    options = [
        "--model",
        "<b>theirs",
        "--predictions",
        str(sheet),
        "--split",
        "all",
        *DEFAULT_LABEL_OPTIONS,
        "--background",
    ]
    assert shlex.split(command)[3:] == ["--project", str(project.folder), *options]
    gui.click(dialog.start_button)
    assert "Cannot read" in dialog.error_label.text() and not launched_runs

    write_label_table(project.label(), sheet)
    gui.click(dialog.start_button)
    (run,) = launched_runs
    wait_until(lambda: not get_status(run).is_active)
    assert (get_status(run).state, read_job(run).command) == ("finished", command)

    scores_dialog, static = ScoresDialog(gui.window, run), read_scores(run).baselines["static"]
    scores_dialog.show()
    assert scores_dialog.caveats_label.text().startswith(
        "Simulated data"
    ) and scores_dialog.description_label.text().startswith("<b>theirs")
    assert [column.title for column in scores_dialog.metrics.columns][1:4] == [
        "model",
        "static",
        "static_world",
    ]
    name, model, baseline, *_ = scores_dialog.metrics.cells[0]
    assert (name, model, baseline[:5]) == ("Accuracy", "1.000 [1.000, 1.000]", f"{static['accuracy']:.3f}")
    scores_dialog.sliced_metric.setCurrentText("Accuracy")
    slices = [(name, scenes, model) for name, scenes, _, _, model, *_ in scores_dialog.slices.cells]
    assert slices[:2] == [("weather: clear", "2", "1.000 [1.000, 1.000]"), ("time of day: day", "1", "1.000")]
    assert scores_dialog.width() <= 1366 and scores_dialog.height() <= 700
    scores_dialog.close()


def create_windows(correct_count):
    return [
        window
        for index in range(2)
        for window in make_scene_predictions(
            make_scene(index, "fog"), {"direct": correct_count, "rules": 1}, 4
        )
    ]


def show_scores_dialog(qtbot, run):
    dialog = ScoresDialog(None, run)
    qtbot.addWidget(dialog)
    dialog.show()
    assert dialog.caveats_label.text().startswith("Simulated data") and dialog.height() <= 700
    return dialog


def test_a_scene_models_scores_are_printed_and_shown(qtbot, tmp_path, capsys):
    score_scenes(tmp_path, create_windows(3), "<b>mine", "", ["simulated"], {})
    print_scores(tmp_path, as_json=True)
    assert json.loads(capsys.readouterr().out)["baselines"]["rules"]["core_balanced_accuracy"] == 0.25
    dialog = show_scores_dialog(qtbot, tmp_path)
    assert dialog.description_label.text().startswith("<b>mine: 96 windows")
    assert [text[:5] for text in dialog.tables["Direct path"].cells[0][1:5]] == [
        "0.750",
        "0.250",
        "0.283",
        "0.283",
    ]


def test_an_audit_is_printed_and_shown_even_without_its_figure(qtbot, tmp_path, capsys):
    cells = [
        write_ablation_cell(tmp_path, "aligned", 1, control, create_windows(correct_count))
        for control, correct_count in (("real", 3), ("zeroed", 1))
    ]
    write_audit(tmp_path, cells, [], simulated=True)
    (tmp_path / "audit.png").unlink()
    print_scores(tmp_path)
    assert "real radar scored higher" in capsys.readouterr().out
    assert (
        show_scores_dialog(qtbot, tmp_path)
        .tables["Dependence on the radar"]
        .cells[0][2]
        .startswith("+0.5000")
    )
