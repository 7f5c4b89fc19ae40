"""Tests of review by object: grouping, decisions, splits and merges, and object sheets."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs
from support.corruption import make_fuzz_settings
from support.data import read_csv
from support.workbooks import FILE_FORMATS, write_table_file

from dopplerlens.core import ConsensusFilter, LabelSettings, PaperFilter, UserError, judge, open_project
from dopplerlens.core.review.error_signals import compute_error_signals
from dopplerlens.core.review.object_decisions import (
    ModelValue,
    ObjectDecision,
    add_model_values,
    create_merge_events,
    create_object_verdicts,
    create_split_events,
)
from dopplerlens.core.review.object_queue import ObjectQueue, read_track_labels
from dopplerlens.core.review.queue import QueueFilter
from dopplerlens.core.review.sheet_import import import_verdicts
from dopplerlens.core.review.status import compute_review_status
from dopplerlens.core.review.verdict_exchange import export_verdicts, merge_verdicts
from dopplerlens.core.utils.progress import ignore_progress
from dopplerlens.core.verdicts.log import VerdictLog

PAPER = LabelSettings(PaperFilter())


@pytest.fixture(scope="module")
def indexed_project(simulated, tmp_path_factory):
    return open_project(simulated, tmp_path_factory.mktemp("objects") / "it's a [project]")


@pytest.fixture
def project(indexed_project, tmp_path):
    """Return a project with an empty verdict log and the module's caches."""
    return replace(indexed_project, verdicts=VerdictLog(tmp_path / "verdicts.sqlite", "tester"))


def build_queue(project, settings=PAPER, **filter_fields):
    signal_store = compute_error_signals(project.dataset, project.cache, settings, ignore_progress)
    return ObjectQueue(project, signal_store, QueueFilter(**{"use_boxes": False} | filter_fields))


def get_ids(members):
    return {member.label.id for member in members}


@pytest.fixture(scope="module")
def queue(indexed_project):
    return build_queue(indexed_project)


@pytest.fixture(scope="module")
def vehicle(queue):
    """Return the labels of the first vehicle that has outliers and other labels, in several frames."""
    return next(
        queue.read_labels(index)
        for index, item in enumerate(queue)
        if item.object_class == "vehicle"
        and 0 < item.outlier_count < item.label_count
        and item.end_s - item.start_s > 1.1
    )


def test_every_kept_label_is_in_one_object_in_ranking_order(project, queue):
    label_ids = [member.label.id for index in range(len(queue)) for member in queue.read_labels(index)]
    assert len(label_ids) == len(set(label_ids)) == project.label(PAPER).summary.kept > 5 * len(queue)
    scores = [item.expected_wrong for item in queue]
    assert scores == sorted(scores, reverse=True) and scores[0] > scores[-1] == 0
    assert [item.outlier_count for item in queue if item.title == "static background"] == [0, 0]


def test_outliers_are_the_labels_whose_pixel_shows_another_velocity(simulated, queue):
    expected_mps = {
        f"radar:{row['frame']}:CAM_FRONT:{row['radar']}:{row['row']}": float(
            row["seen_radial_ground_mps"] or "nan"
        )
        for row in read_csv(simulated / "truth" / "returns.csv")
    }
    wrong_members = [
        member
        for index in range(len(queue))
        for member in queue.read_labels(index)
        if abs(member.label.radial_ground_mps - expected_mps[member.label.id]) > 1
    ]
    assert sum(member.is_outlier for member in wrong_members) > 0.6 * len(wrong_members)


def test_decision_selects_outliers_or_a_time_range(vehicle):
    def get_decided_ids(**fields):
        return {
            verdict.label_id
            for verdict in create_object_verdicts([vehicle], ObjectDecision("reject", **fields))
        }

    end_s = vehicle[-1].time_s
    assert get_decided_ids() == get_ids(vehicle)
    assert get_decided_ids(outliers_only=True) == get_ids(member for member in vehicle if member.is_outlier)
    assert get_decided_ids(range_s=(end_s, 99)) == get_ids(
        member for member in vehicle if member.time_s == end_s
    )
    with pytest.raises(UserError, match="no label in this time range"):
        get_decided_ids(range_s=(98, 99))
    with pytest.raises(UserError, match="changes along a track"):
        create_object_verdicts([vehicle], ObjectDecision("correct", radial_mps=5))
    with pytest.raises(UserError, match="Evaluate a model"):
        create_object_verdicts([vehicle], ObjectDecision("correct", value_source="model"))
    answered = add_model_values(vehicle, {vehicle[-1].label.frame: ModelValue(7.0)})
    verdicts = create_object_verdicts([answered], ObjectDecision("correct", value_source="model"))
    assert {(verdict.label_id.split(":")[1], verdict.speed_mps) for verdict in verdicts} == {
        (vehicle[-1].label.frame, 7)
    }


@pytest.mark.parametrize(
    ("label_motion", "label_radial_mps", "model_motion", "expected_motion"),
    [
        ("moving", 0.3, "moving", "moving"),
        ("stationary", 0.0, "moving", "moving"),
        ("moving", 0.3, "stationary", "stationary"),
        ("moving", 0.3, None, "moving"),
        ("moving", 9.0, None, "stationary"),
        ("stationary", 0.0, None, "stationary"),
    ],
)
def test_motion_class_of_a_model_value_near_zero(
    vehicle, label_motion, label_radial_mps, model_motion, expected_motion
):
    member = next(member for member in vehicle if not member.is_outlier)
    label = structs.replace(member.label, motion=label_motion, radial_ground_mps=label_radial_mps)
    labels = add_model_values([member._replace(label=label)], {label.frame: ModelValue(0.2, model_motion)})
    (verdict,) = create_object_verdicts([labels], ObjectDecision("correct", value_source="model"))
    assert (verdict.speed_mps, verdict.motion) == (0.2, expected_motion)


def test_decision_keeps_earlier_verdicts_unless_all_labels_have_one(project, vehicle):
    queue = build_queue(project)
    index = queue.find_index(vehicle[0].label.id)
    project.verdicts.record([judge(vehicle[0].label, "unsure")])
    for kind, expected in (
        ("accept", {"unsure": 1, "accepted": len(vehicle) - 1}),
        ("reject", {"rejected": len(vehicle)}),
    ):
        project.verdicts.record(create_object_verdicts([queue.read_labels(index)], ObjectDecision(kind)))
        assert queue.load_new_verdicts(1000) and queue[index].status_counts == expected
    assert build_queue(project).find_index(vehicle[0].label.id) is None
    assert len(build_queue(project, verdict="rejected")) == 1


@pytest.mark.parametrize("source", ["track", "box"])
def test_taken_value_is_exported_with_another_filter(project, vehicle, tmp_path, source):
    project.verdicts.record(create_object_verdicts([vehicle], ObjectDecision("correct", value_source=source)))
    project.export(tmp_path / "out.csv", reviewed_only=True)
    actual_mps = {row["id"]: float(row["radial_ground_mps"]) for row in read_csv(tmp_path / "out.csv")}
    expected_mps = {
        member.label.id: getattr(member, f"{source}_radial_mps")
        for member in vehicle
        if source == "box" or not member.may_be_beside_object
    }
    assert actual_mps == pytest.approx(
        {key: value for key, value in expected_mps.items() if value is not None}, abs=1e-3
    )


def test_split_and_merge_survive_other_settings_and_are_undone(project, simulated, vehicle, tmp_path):
    def find_indices(source_project, settings=PAPER):
        queue = build_queue(source_project, settings)
        return [
            {queue.find_index(label_id) for label_id in get_ids(part)} - {None} for part in (earlier, later)
        ]

    split_s = vehicle[-1].time_s
    earlier, later = (
        [member for member in vehicle if (member.time_s >= split_s) == is_later] for is_later in (False, True)
    )
    queue = build_queue(project)
    project.verdicts.record(create_split_events(vehicle, split_s))
    assert not queue.load_new_verdicts(1000)
    export_verdicts(project, tmp_path / "verdicts.json")
    colleague = replace(project, verdicts=VerdictLog(tmp_path / "colleague.sqlite", "colleague"))
    assert merge_verdicts(colleague, tmp_path / "verdicts.json").conflicts == 0
    other_settings = LabelSettings(ConsensusFilter(sweeps=0, half_width_m=0.5))
    for first_indices, second_indices in (find_indices(project), find_indices(colleague, other_settings)):
        assert len(first_indices) == len(second_indices) == 1 and first_indices != second_indices
    status = compute_review_status(project, project.label())
    assert (status.verdicts, status.elsewhere) == ({}, 0)

    project.verdicts.record(create_merge_events([earlier, later]))
    first_indices, second_indices = find_indices(project)
    assert first_indices == second_indices
    project.verdicts.undo_batch()
    track_id = queue[queue.find_index(later[0].label.id)].track
    (scene,) = project.scenes(later[0].label.scene)
    assert get_ids(later) <= get_ids(
        members := read_track_labels(project, PAPER, scene, track_id, split_s, ignore_progress)
    )
    assert get_ids(earlier).isdisjoint(get_ids(members))
    with pytest.raises(UserError, match="after its first label"):
        create_split_events(vehicle, vehicle[0].time_s)


@pytest.fixture(scope="module")
def sheet_rows(queue, vehicle, tmp_path_factory):
    """Return the rows of the queue's sheet, with that of `vehicle` first."""
    queue.write_table(path := tmp_path_factory.mktemp("sheet") / "objects.csv")
    queue.write_table(path)  # an unedited sheet may be overwritten
    rows = read_csv(path)
    assert len(rows) == len(queue)
    return [rows.pop(queue.find_index(vehicle[0].label.id)), *rows]


@pytest.fixture
def import_edit(project, sheet_rows, tmp_path):
    def write_and_import(file_format=FILE_FORMATS[0], **cells):
        first_row = sheet_rows[0] | cells
        rows = [
            list(first_row),
            *([row.get(name, "") for name in first_row] for row in [first_row, *sheet_rows[1:]]),
        ]
        return import_verdicts(project, write_table_file(tmp_path, rows, file_format), LabelSettings())

    return write_and_import


@pytest.mark.parametrize("file_format", FILE_FORMATS)
def test_object_sheet_imports_in_every_format(project, import_edit, sheet_rows, vehicle, file_format):
    result = import_edit(file_format, verdict="Reject", apply_to="Outliers", note="hidden")
    assert (result.without_verdict, result.ignored_columns) == (len(sheet_rows) - 1, [])
    assert {(event.label_id, event.reason, event.note) for event in project.verdicts.read_events()} == {
        (member.label.id, "outlier", "hidden") for member in vehicle if member.is_outlier
    }


def test_object_sheet_is_imported_again_edited_and_undone(project, import_edit, vehicle):
    assert import_edit(verdict="accept").recorded == len(vehicle)
    assert import_edit(verdict="accept").unchanged == len(vehicle)
    last_frame = [
        member
        for member in vehicle
        if member.time_s == vehicle[-1].time_s and member.get_source_value("track")
    ]
    start = f"{vehicle[-1].time_s:.2f}".replace(".", ",")
    assert import_edit(verdict="correct", value_from="track", start_s=start).replaced == len(last_frame)
    actual_mps = {event.label_id: event.speed_mps for event in project.verdicts.undo_batch()}
    assert actual_mps == pytest.approx(
        {member.label.id: member.track_radial_mps for member in last_frame}, abs=1e-3
    )


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"verdict": "reject", "id": "object:0123"}, "wrote no sheet"),
        ({"verdict": "reject", "apply_to": "some"}, "all or outliers"),
        ({"verdict": "reject", "start_s": "soon"}, "not a time"),
        ({"verdict": "correct"}, "takes either"),
        ({"verdict": "accept", "value_from": "track"}, "takes either"),
        ({"apply_to": "outliers"}, "no verdict"),
    ],
)
def test_invalid_object_row_imports_nothing(project, import_edit, cells, message):
    with pytest.raises(UserError, match=f"row 2: .*{message}"):
        import_edit(**cells)
    assert not project.verdicts.read_events()


@make_fuzz_settings(15)
@given(
    cells=st.dictionaries(
        st.sampled_from(["start_s", "end_s", "apply_to", "motion"]), st.text("1-.,einfas ", max_size=4)
    )
)
def test_random_object_cells_are_imported_or_refused(import_edit, cells):
    try:
        import_edit(verdict="unsure", **cells)
    except UserError as error:
        assert "row 2" in str(error)
