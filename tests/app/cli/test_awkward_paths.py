"""Commands that start no job accept special characters in paths.

`benchmarks/fault_tolerance.py` covers jobs.
"""

import json
import shutil

from support.data import find_kept_label, read_csv
from support.process_faults import SPECIAL_CHARACTERS
from typer.testing import CliRunner

from dopplerlens.app.cli import app
from dopplerlens.core import open_project
from dopplerlens.core.failures.cases import find_cases, save_set
from dopplerlens.core.failures.loading import open_results
from dopplerlens.core.failures.records import Slice


def test_commands_accept_special_characters_in_paths(simulated, compact_run, tmp_path):
    def make_path(name):
        return tmp_path / f"id=1 {SPECIAL_CHARACTERS} $$ * ?" / f"{SPECIAL_CHARACTERS} {name}"

    def run_cli(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--project", str(project.folder), "--json"])
        assert result.exit_code == 0, (arguments, result.exception, result.output)
        return json.loads(result.stdout)

    data = shutil.copytree(simulated, make_path("data"))
    model = shutil.copytree(compact_run, make_path("model"))
    label = find_kept_label(project := open_project(data, make_path("project")))
    make_path("verdicts.csv").write_text(f"id,verdict,radial_ground_mps\n{label.id},correct,3\n")
    make_path("centres.csv").write_text(f"frame,x_m,y_m\n{label.frame},20,1\n")
    cases = find_cases(open_results(project, model), Slice("radial"))
    save_set(project, SPECIAL_CHARACTERS, cases, "")

    assert run_cli("info", data)["scenes"] == 2
    run_cli("review", "import", data, make_path("verdicts.csv"))
    run_cli(
        "review",
        "predictions",
        data,
        make_path("verdicts.csv"),
        "--model",
        SPECIAL_CHARACTERS,
        "--trained-on",
        "val",
    )
    run_cli("review", "export", data, "--out", make_path("mine.json"))
    run_cli("review", "merge", data, make_path("mine.json"))
    run_cli("proposals", "import", data, make_path("centres.csv"))
    assert SPECIAL_CHARACTERS in json.dumps(run_cli("sets", data), ensure_ascii=False).replace('\\"', '"')
    outputs = {
        "labels.parquet": ["label", data],
        "scenes.csv": ["label", data, "--kind", "scene"],
        "kept.csv": ["export", data, "--format", "csv"],
        "set.jsonl": ["export", data, "--format", "jsonl", "--set", SPECIAL_CHARACTERS],
        "queue.csv": ["review", "queue", data, "--set", SPECIAL_CHARACTERS],
        "packed": ["train", "compact", data, "--pack"],
    }
    for name, arguments in outputs.items():
        run_cli(*arguments, "--out", make_path(name))
        assert make_path(name).stat().st_size
    assert {row["id"]: row["radial_ground_mps"] for row in read_csv(make_path("kept.csv"))}[label.id] == "3.0"
