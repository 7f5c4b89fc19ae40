import numpy as np
import pytest
from msgspec import structs
from support.data import StubDataset, find_kept_label, load_labelled_frame, make_car_boxes, read_csv
from support.label_references import compute_vehicle_references, mark_wrong_queue_items

from dopplerlens.core import LabelSettings, PaperFilter, UserError, judge, open_project
from dopplerlens.core.review.error_signals import (
    ERROR_SIGNAL_COLUMNS,
    compute_error_signals,
    compute_frame_signals,
)
from dopplerlens.core.review.object_verdicts import find_object_labels, has_track, propagate_verdict
from dopplerlens.core.review.predictions import import_predictions, save_predictions
from dopplerlens.core.review.queue import QueueFilter, ReviewQueue
from dopplerlens.core.utils.progress import ignore_progress

PAPER = LabelSettings(PaperFilter())


def build_queue(project, settings=PAPER, **filter_fields):
    return ReviewQueue(
        project,
        compute_error_signals(project.dataset, project.cache, settings, ignore_progress),
        QueueFilter(**filter_fields),
    )


def test_the_real_queue_finds_the_papers_wrong_labels_without_boxes(real_nuscenes):
    project = open_project(real_nuscenes)
    expected = compute_vehicle_references(project)
    wrong = mark_wrong_queue_items(build_queue(project, use_boxes=False, needs_image=False), expected)
    assert len(wrong) == 2777 and wrong[: len(wrong) // 10].mean() >= 0.85


def test_the_queue_holds_every_kept_label_once_in_order_with_reasons(project):
    items = list(build_queue(project))
    assert len({item.label.id for item in items}) == len(items) == project.label(PAPER).summary.kept
    assert [item.suspicion for item in items] == sorted((item.suspicion for item in items), reverse=True)
    assert all(item.reasons for item in items if item.suspicion > 0.3) and items[0].suspicion > 0.5


def test_compute_frame_signals_fills_every_column():
    returns = [(20, 8, 4), (20, 9.5, -4), (18, -6, 6), (18, 0, 0)]
    dataset = StubDataset.from_constant_velocity(returns, make_car_boxes((20, -6.5, 0), (20, 0, 5)))
    dataset.sweeps[10].append((60, -35, 12))
    error_signals = dict(
        zip(
            ERROR_SIGNAL_COLUMNS,
            compute_frame_signals(dataset, dataset.compute_labelled_frame(PAPER), PAPER),
            strict=True,
        )
    )
    assert error_signals["opposing_fraction"].tolist() == [0.5, 0.5, 0, 0, 0]
    assert error_signals["unconfirmed"].tolist() == [0, 0, 0, 0, 1]
    np.testing.assert_allclose(error_signals["other_mps"], [np.nan, np.nan, 0, 5, np.nan], atol=0.01)


def test_queue_filters_select_matching_labels(project):
    clear, night = project.dataset.scenes
    assert {item.label.scene for item in build_queue(project, scenes=("night",))} == {night.name}
    assert len(build_queue(project, scenes=(clear.name,), condition="night")) == 0
    assert {item.label.motion for item in build_queue(project, motion="moving")} == {"moving"}
    assert all("box track" in " ".join(item.reasons) for item in build_queue(project, reason="box"))
    assert (
        len(build_queue(project, reason="box"))
        > 0
        == len(build_queue(project, reason="box", use_boxes=False))
    )
    first = build_queue(project)[0].label
    project.verdicts.record([judge(first, "reject")])
    assert build_queue(project)[0].label != first
    assert [item.label for item in build_queue(project, verdict="rejected")] == [first]
    with pytest.raises(UserError, match="no reason"):
        build_queue(project, reason="x' OR 1")


def test_box_labels_can_be_queued(project):
    items = list(build_queue(project, LabelSettings(source="boxes")))
    assert items and {item.label.source for item in items} == {"boxes"}


def test_queue_uses_only_predictions_for_scenes_outside_the_training_set(project, tmp_path):
    train_label = find_kept_label(project, scene=0)
    held_out_label = find_kept_label(project, scene=1)
    (tmp_path / "p.csv").write_text(f"id,radial_ground_mps\n{train_label.id},9\n{held_out_label.id},9\n")
    assert import_predictions(project, tmp_path / "p.csv", "run-1", project.dataset.scenes[:1]) == 1
    (item,) = build_queue(project, LabelSettings(), reason="model")
    assert (
        item.label == held_out_label
        and item.reasons[0].startswith("run-1 says +9.00")
        and not project.verdicts.read_events()
    )


def test_queue_is_written_as_a_sheet_in_order(project, tmp_path):
    queue = build_queue(project)
    queue.write_table(tmp_path / "queue.csv")
    assert [row["id"] for row in read_csv(tmp_path / "queue.csv")] == [item.label.id for item in queue]


def test_object_labels_are_grouped_by_box_or_similar_neighbours():
    dataset = StubDataset.from_constant_velocity(
        [(18, -8, 5), (21.5, -7.5, 5), (18, 8, 0), (19, 9, 0), (19, 10.9, 0)], make_car_boxes((20, -8, 5))
    )
    labelled = dataset.compute_labelled_frame(LabelSettings())
    rows = labelled.labels.rows()
    assert (
        find_object_labels(labelled, rows[0]) == rows[:2]
        and find_object_labels(labelled, rows[2]) == rows[2:4]
    )


def test_track_verdict_spans_frames_keeps_earlier_verdicts_and_is_one_undo_step(project):
    labelled = load_labelled_frame(project)
    settings = LabelSettings()
    label = min(
        (r for r in labelled.labels.rows() if r.kept and r.motion == "moving"), key=lambda r: r.depth_m
    )
    verdicts = propagate_verdict(
        project, labelled, settings, label, judge(label, "reject", reason="ghost"), "track"
    )
    assert len({verdict.label_id.split(":")[1] for verdict in verdicts}) > 2

    project.verdicts.record(verdicts[-1:])
    project.verdicts.record(
        propagate_verdict(project, labelled, settings, label, judge(label, "accept"), "track")
    )
    kinds = [active_verdicts[-1].kind for active_verdicts in project.verdicts.get_active_verdicts().values()]
    assert (kinds.count("reject"), kinds.count("accept")) == (1, len(verdicts) - 1)
    project.verdicts.undo_batch()
    assert list(project.verdicts.get_active_verdicts()) == [verdicts[-1].label_id]
    with pytest.raises(UserError, match="changes along its track"):
        propagate_verdict(project, labelled, settings, label, judge(label, "correct", speed_mps=5), "track")


def test_only_a_model_that_beats_the_baseline_ranks(project):
    speeds_mps = {item.label.id: item.label.radial_ground_mps for item in build_queue(project)}
    shuffled_mps = np.random.default_rng(0).permutation(list(speeds_mps.values())).tolist()
    save_predictions(project, "it's random", dict(zip(speeds_mps, shuffled_mps, strict=True)), ())
    queue = build_queue(project, reason="model")
    assert len(queue) == 0 and queue.warnings[0].startswith("it's random does not beat")

    disputed_id = next(iter(speeds_mps))
    save_predictions(project, "accurate", speeds_mps | {disputed_id: speeds_mps[disputed_id] + 5}, ())
    (item,) = build_queue(project, reason="model")
    assert item.label.id == disputed_id and any(text.startswith("accurate says") for text in item.reasons)


def test_track_scope_follows_the_radar_track_without_a_box(project):
    labelled = load_labelled_frame(project)
    labelled = structs.replace(labelled, boxes=None)
    label = next(row for row in labelled.labels.rows() if row.kept and row.object_class == "vehicle")
    verdicts = propagate_verdict(project, labelled, LabelSettings(), label, judge(label, "reject"), "track")
    assert len({verdict.label_id.split(":")[1] for verdict in verdicts}) > 1
    assert not has_track(labelled, structs.replace(label, object_class=None))
