import shutil

import pytest
from support.data import find_kept_label, read_csv, read_stored_rows

from dopplerlens.core import UserError, judge, open_project
from dopplerlens.core.exports.export import check_export


def test_nothing_may_be_written_into_the_dataset(project, simulated):
    with pytest.raises(UserError, match="inside the dataset"):
        open_project(simulated, simulated / "work")
    with pytest.raises(UserError, match="inside the dataset"):
        project.export(simulated / "samples" / ".." / "labels.csv")
    with pytest.raises(UserError, match="holds your work"):
        project.export(project.verdicts.path, "csv")


def test_the_cache_is_safe_to_delete(project, simulated, tmp_path):
    label = find_kept_label(project)
    project.verdicts.record([judge(label, "correct", speed_mps=3)])
    project.export(tmp_path / "before.csv")
    shutil.rmtree(project.cache)
    open_project(simulated, project.folder).export(tmp_path / "after.csv")
    assert read_csv(tmp_path / "after.csv") == read_csv(tmp_path / "before.csv")


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        ('{"format": 2}', "newer"),
        ('{"format": 1, "fingerprint": "x"}', "another dataset"),
        ("{", "Cannot read"),
    ],
)
def test_a_foreign_project_is_refused_untouched(simulated, tmp_path, marker, message):
    directory = tmp_path / "foreign"
    directory.mkdir()
    (directory / "project.json").write_text(marker)
    with pytest.raises(UserError, match=message):
        open_project(simulated, directory)
    assert [path.read_text() for path in directory.iterdir()] == [marker]


def test_scenes_are_chosen_by_name_split_or_condition(project):
    clear, night = project.dataset.scenes
    assert project.scenes(["Night"]) == [night] and project.scenes([clear.name, night.split]) == [
        clear,
        night,
    ]
    with pytest.raises(UserError, match="sleet"):
        project.scenes(["sleet"])


def test_damaged_cache_is_rebuilt(project, simulated):
    original = read_stored_rows(project.label())
    for path in project.cache.rglob("*.parquet"):
        path.write_bytes(path.read_bytes()[:20])
    assert read_stored_rows(open_project(simulated, project.folder).label()) == original


def test_directory_names_are_not_parsed_as_hive_partitions(project, dataset_copy, tmp_path):
    (tmp_path / "token=a").mkdir()
    other = open_project(
        dataset_copy.rename(tmp_path / "token=a" / "data"), tmp_path / "scene=night" / "frame=3"
    )
    assert read_stored_rows(other.label()) == read_stored_rows(project.label())


def test_symlinked_sensor_directory_counts_as_the_dataset(dataset_copy, tmp_path):
    (dataset_copy / "maps").rename(tmp_path / "disk")
    (dataset_copy / "maps").symlink_to(tmp_path / "disk")
    with pytest.raises(UserError, match="inside the dataset"):
        open_project(dataset_copy).export(tmp_path / "disk" / "labels.csv")


def test_mismatched_output_suffix_is_rejected_before_labelling(tmp_path):
    with pytest.raises(UserError, match="does not match the format parquet"):
        check_export("parquet", tmp_path / "labels.CSV")
