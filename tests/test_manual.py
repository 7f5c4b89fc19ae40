import re
import runpy
from pathlib import Path

import msgspec
import pytest
from support.manual import PAGES, ROOT, read_example
from support.training import run_jobs_in_process

from dopplerlens.core import open_project
from dopplerlens.core.labels.settings import Filter
from dopplerlens.training.recipes import load_recipe


def test_the_python_example_runs(simulated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(read_example("reference.md", "Python API"), namespace := {"DATA": simulated})
    assert namespace["manifest"]["verdicts"] == {"corrected": 1}
    assert namespace["answer"].radial_ground_mps == namespace["label"].radial_ground_mps


@run_jobs_in_process()
def test_the_training_example_runs_and_its_recipe_is_the_default(simulated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.toml").write_text(read_example("training.md", "Recipes", "toml"))
    assert load_recipe("compact", "mine.toml") == load_recipe("compact")
    exec(read_example("training.md", "Compact model"), namespace := {"DATA": simulated, "STEPS": 2})
    assert namespace["scores"].model["unparsed"] == 0


def test_the_failures_example_runs(simulated, compact_run):
    exec(read_example("evaluation.md", "Failures"), namespace := {"DATA": simulated, "RUN": compact_run})
    assert namespace["worst"].is_wrong("radial") and namespace["evidence"]


def test_the_evaluation_example_runs(simulated):
    exec(read_example("evaluation.md", "Evaluation"), namespace := {"DATA": simulated})
    assert namespace["scores"].movers > 0


def test_the_scene_questions_example_runs(simulated_kradar, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = read_example("concepts.md", "Scene questions").replace('"k-radar"', "DATA").replace('"46"', '"1"')
    exec(code, {"DATA": simulated_kradar})
    assert '"other"' in Path("questions.jsonl").read_text("utf-8")


def test_the_simulator_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(re.sub(r"scenes=\d+", "scenes=1, seconds=1", read_example("datasets.md", "Simulator")), {})
    assert open_project(Path("drives")).dataset.simulated
    assert open_project(Path("sequences")).dataset.simulated


def test_reference_is_current():
    script = runpy.run_path(str(ROOT / "resources" / "scripts" / "update_reference.py"))
    expected = script["render_reference"]()
    assert script["REFERENCE_PATH"].read_text("utf-8") == expected, (
        "Run resources/scripts/update_reference.py."
    )


def test_the_preset_example_loads():
    assert msgspec.json.decode(read_example("concepts.md", "Filters", "json"), type=Filter).sweeps == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text("utf-8"))
    for name, _, heading in (target.partition("#") for target in targets):
        target_path = page.parent / (name or page.name)
        assert target_path.exists(), name
        assert not heading or re.search(
            rf"(?im)^#+ {heading.replace('-', '[- ]')}$", target_path.read_text("utf-8")
        )
