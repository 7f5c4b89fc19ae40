"""Fault tests: a killed writer, a full disk and a dataset that becomes unavailable.

`benchmarks/fault_tolerance.py` runs longer versions of each.
"""

import errno
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import pytest
from support.process_faults import find_leftover_files

from dopplerlens.core import LabelSettings, UserError, open_project
from dopplerlens.core.datasets.summary import summarize_dataset
from dopplerlens.core.snapshots.pixel_builder import create_label_snapshot
from dopplerlens.core.snapshots.pixel_snapshot import open_label_snapshot, update_moved_image_root
from dopplerlens.core.snapshots.splits import Split
from dopplerlens.core.utils import files
from dopplerlens.core.utils.files import atomic_write, remove_orphaned_directories

WRITER = """
import sys, pathlib
from dopplerlens.core.utils.files import atomic_write
with atomic_write(pathlib.Path(sys.argv[1])) as temporary_path:
    temporary_path.write_text("half")
    print(flush=True)
    input()
"""
DATASET_MISSING_MESSAGE = "dataset is no longer at"


def test_killed_writer_keeps_the_old_file_and_the_next_write_removes_its_temporary_file(tmp_path):
    (output_path := tmp_path / "out.csv").write_text("old")
    (tmp_path / (other_host_name := ".partial-00000000-999999999-another-machine")).mkdir()
    command = [sys.executable, "-c", WRITER, output_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        remove_orphaned_directories(tmp_path)
        assert len(find_leftover_files(tmp_path)) == 2
        writer.kill()
    assert output_path.read_text() == "old"
    with atomic_write(output_path) as temporary_path:
        temporary_path.write_text("new")
    assert find_leftover_files(tmp_path) == [other_host_name]


@pytest.mark.parametrize("error", [OSError(errno.EDQUOT, "Quota"), OSError("9 requested and 4 written")])
def test_disk_full_error_names_the_target_path(tmp_path, monkeypatch, error):
    monkeypatch.setattr(files, "is_out_of_space", lambda directory: True)
    with (
        pytest.raises(UserError) as error_info,
        atomic_write(tmp_path / "run") as run,
        atomic_write(run / "labels"),
    ):
        raise error
    assert str(error_info.value).startswith(f"Cannot write {tmp_path / 'run' / 'labels'}: the disk is full.")
    assert not list(tmp_path.iterdir())


def make_failing_reader(error):
    def raise_error(missing_path):
        raise error

    return raise_error


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda missing_path: missing_path.read_bytes(), r"Cannot read .*input.csv: No such file"),
        (
            lambda missing_path: missing_path.parent.read_bytes(),
            r"Cannot read .*: (Is a directory|Permission denied)",
        ),
        (lambda missing_path: duckdb.read_csv(str(missing_path)), r".*input.csv.*out.csv was not written"),
        (
            make_failing_reader(OSError(errno.EIO, "Input/output error")),
            r"Input/output error. .*out.csv was not written",
        ),
    ],
)
def test_a_failed_read_in_an_atomic_write_is_not_reported_as_a_failed_write(tmp_path, read, expected):
    with pytest.raises(UserError, match=f"^{expected}"), atomic_write(tmp_path / "out.csv"):
        read(tmp_path / "input.csv")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "write", [lambda path: path.write_text("a"), lambda path: duckdb.sql("SELECT 1").write_csv(str(path))]
)
def test_a_failed_write_names_the_target(tmp_path, write):
    with (
        pytest.raises(UserError, match=r"^Cannot write .*out: No such"),
        atomic_write(tmp_path / "out") as temporary_path,
    ):
        write(temporary_path / "absent" / "a.csv")


def make_dataset_mover(stage, data):
    """Return a progress callback that renames `data` when `stage` begins."""

    def on_progress(current_stage, fraction):
        if current_stage.startswith(stage) and data.exists():
            data.rename(data.with_name("away"))

    return on_progress


@pytest.mark.parametrize("stage", ["Labelling", "Writing"])
def test_dataset_removal_corrupts_neither_the_cache_nor_an_export(dataset_copy, project, tmp_path, stage):
    copy_project = open_project(dataset_copy)
    output_path = tmp_path / "out"
    with pytest.raises(UserError, match=DATASET_MISSING_MESSAGE):
        copy_project.export(
            output_path, "trl", max_labels=4, progress=make_dataset_mover(stage, dataset_copy)
        )
    assert not output_path.exists()
    dataset_copy.with_name("away").rename(dataset_copy)
    assert copy_project.label().summary == project.label().summary


@pytest.mark.parametrize(
    ("name", "unmounted"), [("samples", False), ("sweeps", True), ("sweeps/RADAR_FRONT", False)]
)
def test_broken_link_is_reported_and_does_not_corrupt_the_cache(
    dataset_copy, project, tmp_path, name, unmounted
):
    (link := dataset_copy / name).symlink_to(disk := (dataset_copy / name).rename(tmp_path / "disk"))
    linked_project = open_project(dataset_copy)
    assert not summarize_dataset(linked_project.dataset).broken_links

    def move_link_target(stage, fraction):
        if not (tmp_path / "away").exists():
            disk.rename(tmp_path / "away")
            if unmounted:
                disk.mkdir()

    with pytest.raises(UserError) as error_info:
        linked_project.label(progress=move_link_target)
    expected_prefix = f"The link {link} is broken: it points to {disk},"
    assert str(error_info.value).startswith(expected_prefix)
    assert (
        sum(
            line.startswith(expected_prefix)
            for line in summarize_dataset(open_project(dataset_copy).dataset).format_lines()
        )
        == 1
    )
    (tmp_path / "away").replace(disk)
    assert linked_project.label().summary == project.label().summary


def test_broken_can_bus_link_is_not_fatal(dataset_copy):
    shutil.rmtree(dataset_copy / "can_bus", ignore_errors=True)
    (dataset_copy / "can_bus").symlink_to("elsewhere")
    summary = summarize_dataset(open_project(dataset_copy).dataset)
    assert len(summary.broken_links) == 1 and list(summary.ego_speed_check) == ["doppler"]


def test_dataset_removed_during_indexing_is_reported_as_missing(dataset_copy):
    with pytest.raises(UserError, match=DATASET_MISSING_MESSAGE):
        open_project(dataset_copy, progress=make_dataset_mover("Indexing", dataset_copy))


def test_an_unmounted_dataset_does_not_replace_an_export_with_an_empty_one(dataset_copy, tmp_path):
    (project := open_project(dataset_copy)).export(output_path := tmp_path / "labels.csv")
    original = output_path.read_bytes()
    dataset_copy.rename(tmp_path / "away")
    dataset_copy.mkdir()
    with pytest.raises(UserError, match=DATASET_MISSING_MESSAGE):
        project.export(output_path)
    assert output_path.read_bytes() == original


def test_snapshot_resolves_images_after_the_moved_dataset_is_reopened(dataset_copy, tmp_path):
    project = open_project(dataset_copy)
    before = create_label_snapshot(project, directory := tmp_path / "labels", Split(), LabelSettings())
    moved = dataset_copy.rename(tmp_path / "moved")
    update_moved_image_root(directory, project.folder)
    with pytest.raises(UserError, match="open it at its new path"):
        open_label_snapshot(directory).check_images()
    assert open_project(moved).folder == project.folder
    update_moved_image_root(directory, project.folder)
    (after := open_label_snapshot(directory)).check_images()
    sample = after.get_samples("val")[0]
    assert Path(sample.clip[-1].path).is_relative_to(moved)
    np.testing.assert_equal(after.get_labels(sample).uv, before.get_labels(sample).uv)
