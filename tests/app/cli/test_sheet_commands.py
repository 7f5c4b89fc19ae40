"""Commands that read a verdict sheet or could overwrite one."""

import json

import pytest
from support.data import find_kept_label, read_csv
from support.workbooks import write_table_file
from typer.testing import CliRunner

from dopplerlens.app.cli import app
from dopplerlens.core import LabelSettings, PaperFilter, UserError, judge


@pytest.fixture
def run_cli(project):
    def run_command(command, *arguments):
        cli_arguments = [
            *command.split(),
            project.dataset.root,
            *arguments,
            "--project",
            project.folder,
            "--json",
        ]
        return json.loads(
            CliRunner().invoke(app, list(map(str, cli_arguments)), catch_exceptions=False).stdout
        )

    return run_command


@pytest.fixture
def sheet(project, tmp_path):
    rows = [["id", "verdict", "note"], [find_kept_label(project).id, "reject", "Fußgänger"]]
    return write_table_file(tmp_path, rows, "cp1252")


@pytest.mark.parametrize("command", ["label", "export", "review queue", "review export", "review report"])
def test_command_does_not_overwrite_filled_sheet(run_cli, sheet, command):
    expected = sheet.read_bytes()
    with pytest.raises(UserError, match="has verdicts or notes filled in"):
        run_cli(command, "--out", sheet)
    assert sheet.read_bytes() == expected


def test_object_queue_is_written_and_imported(project, run_cli, tmp_path):
    path = tmp_path / "objects.csv"
    run_cli("review queue", "--by", "object", "--out", path)
    header, first_row, *other_rows = path.read_text().splitlines()
    path.write_text("\n".join([header, first_row.removesuffix(",,") + "reject,,", *other_rows]))
    run_cli("review import", path)
    assert len(project.verdicts.get_active_verdicts()) == int(read_csv(path)[0]["labels"])


def test_importing_again_keeps_a_correction_from_review_judge(project, run_cli, sheet):
    label_id = find_kept_label(project).id
    assert run_cli("review import", sheet)["recorded"] == 1
    run_cli("review judge", label_id, "correct", "--speed", 3.5)
    assert run_cli("review import", sheet)["outdated_rows"] == [2]
    assert [verdict.speed_mps for verdict in project.verdicts.get_active_verdicts()[label_id]] == [3.5]
    assert run_cli("review import", sheet, "--replace")["replaced"] == 1


@pytest.mark.parametrize("command", ["label", "review queue"])
def test_a_sheet_replaces_only_verdicts_given_before_it_was_written(project, run_cli, tmp_path, command):
    earlier = find_kept_label(project, 1)
    later = find_kept_label(project, 2)
    path = tmp_path / "sheet.csv"
    project.verdicts.record([judge(earlier, "accept")])
    run_cli(command, "--out", path)
    project.verdicts.record([judge(later, "accept")])
    path.write_text(f"id,verdict\n{earlier.id},reject\n{later.id},reject\n")
    result = run_cli("review import", path)
    assert (result["replaced"], result["outdated_rows"]) == (1, [3])


def test_review_commands_use_and_name_the_projects_filter(project, run_cli, sheet):
    default_count = run_cli("review queue")["items"]
    project.save_label_settings(LabelSettings(PaperFilter()))
    assert (
        run_cli("review queue")["items"]
        != run_cli("review queue", "--filter", "default")["items"]
        == default_count
    )
    for arguments in (
        ["review queue"],
        ["review status"],
        ["review audit", "--size", 12],
        ["review import", sheet],
        ["review judge", find_kept_label(project).id, "accept"],
    ):
        assert run_cli(*arguments)["filter"] == "paper"
