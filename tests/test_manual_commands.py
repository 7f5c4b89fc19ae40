"""Run the manual's commands, in section order, on tiny datasets and models."""

import re
import shlex
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
from support import radar4d, training
from support.bags import convert_scene, write_bag, write_source_log
from support.data import find_kept_label
from support.kradar_files import make_receding_rows, write_labels
from support.manual import PAGES, ROOT, find_code_blocks, read_sections
from support.process_faults import format_set_options
from support.star import SMOLVLM
from support.tad import write_benchmark
from support.truckscenes import convert_to_truckscenes
from typer.main import get_command
from typer.testing import CliRunner

from dopplerlens.app.cli import app
from dopplerlens.core import open_project
from dopplerlens.core.evaluation import tad
from dopplerlens.core.failures.cases import find_cases, save_set
from dopplerlens.core.failures.loading import open_results
from dopplerlens.core.failures.records import Slice
from dopplerlens.core.review.verdict_exchange import export_verdicts

# These commands block until a window closes or need Slurm. The GUI and job tests cover them.
PARSE_ONLY_PATTERN = re.compile(r"^open|--partition")


def find_commands(text):
    return re.findall(r"(?m)^dopplerlens (.*)", "".join(find_code_blocks(text, "sh")).replace("\\\n", ""))


COMMANDS_BY_SECTION = {
    f"{page.stem}: {heading}": commands
    for page in PAGES
    for heading, text in read_sections(page).items()
    if (commands := find_commands(text))
}


def parse_arguments(line, substitutions):
    """Split `line` into arguments, dropping optional ones and taking the first of each `a|b` choice."""
    line = re.sub(r"\[.*?\](\.\.\.)?|\$VAL", "", line.replace("740 505", "160 110"))
    return [
        str(substitutions.get(token, token.partition("|")[0])) for token in shlex.split(line, comments=True)
    ]


def collect_options(command):
    option_names = {
        name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)
    }
    return option_names.union(*map(collect_options, getattr(command, "commands", {}).values()))


@pytest.mark.parametrize("section", COMMANDS_BY_SECTION)
def test_the_commands_are_accepted(section):
    for line in COMMANDS_BY_SECTION[section]:
        command, arguments = get_command(app), parse_arguments(line, {"N": 1, "F": "csv"})
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        command.make_context("dopplerlens", arguments)
        assert set(re.findall(r"--[a-z-]+", line)) <= collect_options(command), line


def add_small_run_options(arguments, get_fixture):
    """Return `arguments` with options that minimize the command's run time."""
    if arguments[0] == "simulate":
        size_options = (
            ["--points", "300", "--no-images"] if "kradar" in arguments else ["--image-width", "320"]
        )
        return (
            arguments
            if "--tracks" in arguments
            else [*arguments, "--scenes", "2", "--seconds", "1.5", *size_options]
        )
    if arguments[:2] == ["train", "compact"]:
        return arguments + format_set_options(training.TINY_RECIPE | {"steps": 2})
    if arguments[:2] == ["train", "star"] or arguments[0] == "ablate":
        vary_options = ["--vary", "marker=arrow"] * (arguments[0] == "ablate")
        return (
            arguments
            + vary_options
            + format_set_options({"base": get_fixture("tiny_model"), "steps": 1, "scored": 2})
        )
    if arguments[:2] == ["train", "radar4d"] or arguments[0] == "audit":
        plan_options = ["--seed", "1", "--seed", "2", "--ablation", "none"] * (arguments[0] == "audit")
        return (
            arguments
            + plan_options
            + format_set_options(radar4d.TINY_RECIPE | {"base": get_fixture("tiny_llama"), "steps": 1})
        )
    return arguments + ["--max-frames", "1"] * (arguments[0] == "stress")


def prepare_placeholders(section, text, get_fixture):
    """Create the files that a section's commands require, and return each placeholder's value."""
    is_kradar = section.endswith(("K-Radar", "Radar4D-VLM"))
    data = get_fixture("simulated_kradar" if is_kradar else "simulated")
    project, substitutions = open_project(data), {"F": "csv", "N": 1, "OLD": "radar", "scene-0061": "val"}
    substitutions |= dict.fromkeys(("DATA", "~/data/nuscenes", "/data/kradar"), data)
    frame = next(project.dataset.drives(project.dataset.scenes)).frames[-1].id
    substitutions |= dict.fromkeys(("ID", "46/00105"), frame)
    if "--out RUN" not in text:
        trained_run = get_fixture("radar4d_run" if "proposals.png" in text else "compact_run")
        substitutions |= dict.fromkeys(("RUN", "NEW"), shutil.copytree(trained_run, "RUN"))
    if is_kradar:
        Path("answers.csv").write_text(f"frame,risk\n{frame},low\n")
    else:
        Path("answers.csv").write_text(f"id,radial_ground_mps\n{find_kept_label(project).id},1.5\n")
    Path("clicks.csv").write_text(f"id,frame,u,v\na,{frame},160,110\n")
    Path("centres.csv").write_text(f"frame,x_m,y_m\n{frame},12,1\n")
    export_verdicts(project, Path("theirs.json"))
    if "--set NAME" in text:
        save_set(project, "NAME", find_cases(open_results(project, Path("RUN")), Slice("radial")), "")
    if "TAD" in text:
        substitutions |= {"TAD": write_benchmark(project, Path.cwd()), "M": "RUN"}
    if "SmolVLM" in text:
        substitutions[SMOLVLM] = get_fixture("tiny_model")
    if "LABELS" in text:
        substitutions["LABELS"] = write_labels(Path("labels/1").resolve(), make_receding_rows()).parent
    if "/data/man-truckscenes" in text:
        root = convert_to_truckscenes(data, Path("trucks").resolve(), "v1.2-trainval")
        substitutions |= {
            "/data/man-truckscenes": root,
            "/data/man-truckscenes/v1.2-trainval": root / "v1.2-trainval",
        }
        substitutions["fog"] = "val"
    if "BAG" in text:
        for seed, name in enumerate(("BAG", "OTHER_BAG")):
            log = write_source_log(Path(name).resolve(), frames=3, seed=seed).dataset
            substitutions[name] = write_bag(Path(name), convert_scene(log, next(log.drives(log.scenes))))
    if "~/K-Radar" in text:
        dataset_directory = shutil.copytree(data, "parts", ignore=shutil.ignore_patterns("simulated.json"))
        substitutions["~/K-Radar"] = shutil.move(
            Path(dataset_directory, "resources"), Path("repository", "resources")
        )
        substitutions["/disk2/rtnh_wider_1p_1_doppler"] = shutil.move(Path(dataset_directory, "pc1p"), "pc1p")
        substitutions["/data/kradar"] = dataset_directory
    return substitutions


def get_runnable_commands(section):
    return [line for line in COMMANDS_BY_SECTION[section] if not PARSE_ONLY_PATTERN.search(line)]


@pytest.mark.parametrize("section", list(filter(get_runnable_commands, COMMANDS_BY_SECTION)))
def test_the_commands_run(section, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tad, "MAX_RESPONSE_TOKENS", 8)  # a random model never ends its reply
    lines = get_runnable_commands(section)
    substitutions = prepare_placeholders(section, "\n".join(lines), request.getfixturevalue)
    for index, line in enumerate(lines):
        arguments = parse_arguments(
            line, substitutions | {"OUT": f"out-{index}"} | ({"RUN": "packed"} if "--pack" in line else {})
        )
        if arguments[:2] == ["review", "import"]:
            rows = Path("queue.csv").read_text().splitlines()
            Path("queue.csv").write_text(f"{rows[0]}\n{rows[1]}accept\n")
        if arguments[0] == "stress":
            substitutions["STRESS_RUN"] = f"stress-{index}"
            arguments += ["--out", substitutions["STRESS_RUN"]]
        arguments = add_small_run_options(arguments, request.getfixturevalue)
        # A job process takes seconds to import torch. The job and loop tests cover that process.
        with nullcontext() if "--processes" in arguments else training.run_jobs_in_process():
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0 and result.stdout, (line, result.output)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_paths_named_in_page_exist(page):
    for name in re.findall(r"`((?:app|core|training|resources|tests)/[\w./]+)`", page.read_text("utf-8")):
        assert (ROOT / name).exists(), name
