import sqlite3
import threading

import duckdb
import pytest
from PySide6.QtWidgets import QFileDialog, QLabel
from support.data import find_kept_label
from support.driver import wait_until

from dopplerlens.app.gui.panels.frame_tables import LabelTable
from dopplerlens.core import LabelSettings, PaperFilter, UserError, judge, open_project
from dopplerlens.core.labels.settings import load_filter
from dopplerlens.core.review.verdict_exchange import export_verdicts
from dopplerlens.core.verdicts import log
from dopplerlens.core.verdicts.log import VerdictLog


def rank_queue(gui, **criteria):
    if criteria:
        gui.window.review_queue.update_filter(**criteria)
    else:
        gui.press_keys("Ctrl+L")
    wait_until(lambda: not gui.window.review_queue.is_busy)
    gui.wait_until_idle()
    return gui.window.review_queue


def get_visible_text(gui):
    return "\n".join(label.text() for label in gui.window.findChildren(QLabel) if label.isVisible())


def test_queue_is_keyboard_driven_and_undo_steps_back(gui, project):
    gui.state.options.update_settings(filter=PaperFilter())
    review_queue = rank_queue(gui)
    expected = [review_queue.items[index].label.id for index in range(5)]
    assert review_queue.items[0].reasons[0] in get_visible_text(gui) and gui.window.crop.isVisible()
    for key, focus in zip(
        "A2U",
        (gui.window.review_queue_panel.table, gui.window.crop, gui.window.review_queue_panel.boxes),
        strict=True,
    ):
        focus.setFocus()
        gui.press_keys(key)
    gui.press_keys("C")
    gui.type_text("3")
    gui.press_keys("Return")
    actual = [(event.label_id, event.kind) for event in project.verdicts.read_events()]
    assert actual == list(zip(expected, ["accept", "reject", "unsure", "correct"], strict=False))
    assert gui.state.selection.selected.label.id == expected[4]
    gui.press_keys("Ctrl+Z")
    assert review_queue.current_index == 3 and review_queue.get_status(review_queue.current) == "unreviewed"
    assert "undo" in gui.window.inspector.details.history.text()


def test_undo_survives_a_restart(gui, launch, project, simulated):
    judged = rank_queue(gui).current.label.id
    gui.press_keys("R")
    gui.close()
    gui = launch(simulated, project.folder)
    gui.press_keys("PgDown", "Ctrl+Z")
    assert gui.state.selection.selected.label.id == judged and not project.verdicts.get_active_verdicts()


def test_slow_undo_keeps_window_responsive_and_reverts_no_later_verdict(gui, project, monkeypatch):
    gui.press_keys("Down", "A", "Down", "R")
    undo, release = VerdictLog.undo_batch, threading.Event()
    monkeypatch.setattr(
        VerdictLog, "undo_batch", lambda *args, **kwargs: release.wait(30) and undo(*args, **kwargs)
    )
    for key in ("Ctrl+Z", "U", "Ctrl+Z", "Ctrl+Shift+Z", "Right"):
        gui.send_key(key)
    release.set()
    gui.wait_until_idle()
    assert "still under way" in gui.failures.pop() and gui.state.frames.location.frame_index == 1
    assert [verdict.kind for (verdict,) in project.verdicts.get_active_verdicts().values()] == ["accept"]


def test_undo_during_failed_import_reverts_nothing(gui, project, monkeypatch, tmp_path):
    gui.press_keys("Down", "R")
    release = threading.Event()

    def raise_import_error(*_, **options):
        release.wait(30)
        raise UserError("A bad row.")

    monkeypatch.setattr("dopplerlens.app.gui.commands.review.import_verdicts", raise_import_error)
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(tmp_path / "sheet.csv"), ""))
    gui.window.commands["import"].trigger()
    gui.send_key("Ctrl+Z")
    release.set()
    gui.wait_until_idle()
    assert gui.failures.pop() == "A bad row." and "still under way" in gui.failures.pop()
    assert len(project.verdicts.get_active_verdicts()) == 1


def test_key_press_before_next_item_loads_records_no_verdict(gui, project):
    review_queue = rank_queue(gui)
    other_frame_index = next(
        index
        for index, item in enumerate(review_queue.items)
        if item.label.frame != review_queue.current.label.frame
    )
    gui.state.options.update_settings(filter=PaperFilter(radius_px=7))  # so that nothing is prefetched
    review_queue.select_item(other_frame_index)
    gui.window.commands["accept"].trigger()
    assert project.verdicts.read_events() == []


def test_previous_frame_toggle_shows_earlier_image(gui):
    review_queue = rank_queue(gui)
    review_queue.select_item(
        next(
            index
            for index, item in enumerate(review_queue.items)
            if gui.state.frames.get_label_location(item.label.id).frame_index
        )
    )
    gui.wait_until_idle()
    current_image = gui.window.crop.grab().toImage()
    gui.press_keys("F")
    gui.state.verdicts.refresh_events()
    assert (
        gui.state.frames.current.previous_image is not None
        and gui.window.crop.grab().toImage() != current_image
    )
    gui.press_keys("F")
    assert gui.window.crop.grab().toImage() == current_image


def test_extended_scope_applies_to_one_verdict_only(gui, project):
    review_queue = rank_queue(gui)
    rank_queue(gui, motion="moving")
    review_queue.select_item(
        min(range(len(review_queue.items)), key=lambda index: review_queue.items[index].label.depth_m)
    )
    gui.wait_until_idle()
    gui.press_keys("O")
    highlighted_ids = set(gui.state.selection.highlighted_ids)
    gui.press_keys("R")
    assert set(project.verdicts.get_active_verdicts()) == highlighted_ids and len(highlighted_ids) > 1
    assert gui.window.verdict_controller.scope == "label" and not gui.state.selection.highlighted_ids


def test_a_label_can_be_added_at_any_pixel(gui, project):
    gui.click_pixel(40, 20)
    gui.press_keys("N")
    gui.type_text("0")
    gui.press_keys("Return")
    label = gui.state.selection.selected.label
    assert (label.source, label.motion, label.u) == ("manual", "stationary", pytest.approx(40, abs=1))
    assert gui.state.frames.markers.find_index(label.id) is not None and list(
        project.verdicts.get_active_verdicts()
    ) == [label.id]


def test_the_audit_is_blind_and_ends_in_an_estimate(gui, project):
    gui.press_keys("Ctrl+3")
    panel, review_queue = gui.window.review_queue_panel, gui.window.review_queue
    panel.size_box.setValue(12)
    gui.click(panel.new_sample_button)
    wait_until(lambda: review_queue.current is not None)
    project.verdicts.record([judge(review_queue.current.label, "reject", note="a hint")])
    gui.state.verdicts.refresh_events()
    gui.press_keys("Q")
    assert gui.window.inference.question is None and gui.state.selection.selected.status == "unreviewed"
    assert not any(word in get_visible_text(gui) for word in ("a hint", "confidence", "rejected"))
    gui.press_keys("R", *"A" * 11)
    assert "12 of 12 judged, 1 wrong" in panel.summary.text() and "95%" in panel.summary.text()


def test_slider_refilters_frame_and_preset_is_saved(gui, project):
    panel = gui.window.filter_panel
    gui.window.workspaces.docks["Filter"].raise_()
    panel.preset.textActivated.emit("paper")
    gui.wait_until_idle()
    kept, counts = sum(row.label.kept for row in gui.state.frames.rows), panel.counts.get_table_row(4).cells
    panel.sliders[PaperFilter]["radius_px"].slider.setValue(100)
    gui.wait_until_idle()
    assert (
        sum(row.label.kept for row in gui.state.frames.rows) > kept
        and panel.counts.get_table_row(4).cells != counts
    )
    wait_until(lambda: panel.scene_counts.count)
    ((expected_counts,),) = duckdb.sql(
        f"""SELECT countif(kept) || ' / ' || countif(NOT kept)
        FROM {project.label(gui.state.frames.camera_settings).table}
        WHERE scene = '{gui.state.frames.location.scene.name}' AND motion = 'moving'"""
    ).fetchall()
    assert panel.scene_counts.get_table_row(4).cells[1] == expected_counts
    gui.click(panel.save)
    gui.type_text("tight")
    gui.press_keys("Return")
    assert (
        load_filter("tight", project.filters) == PaperFilter(radius_px=1)
        and panel.preset.currentText() == "tight"
    )


def test_merge_conflict_is_resolved_with_one_key(gui, project, simulated, tmp_path, monkeypatch):
    other_project, label = (
        open_project(simulated, tmp_path / "other", "<b>colleague"),
        find_kept_label(project),
    )
    project.verdicts.record([judge(label, "accept")])
    other_project.verdicts.record([judge(label, "reject")])
    export_verdicts(other_project, tmp_path / "theirs.json")
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(tmp_path / "theirs.json"), ""))
    gui.window.commands["merge"].trigger()
    wait_until(lambda: gui.dialog is not None)
    assert "<b>colleague and tester agree on 0 of 1" in gui.dialog.page.toPlainText()
    gui.press_keys("Return")
    rank_queue(gui)
    rank_queue(gui, verdict="conflict")
    assert (gui.state.selection.selected.label.id, gui.state.selection.selected.status) == (
        label.id,
        "conflict",
    )
    gui.press_keys("R")
    assert [verdict.kind for verdict in project.verdicts.get_active_verdicts()[label.id]] == ["reject"]


def test_two_windows_share_verdicts(gui, launch, project, simulated):
    second = launch(simulated, project.folder)
    second.press_keys("Down", "A")
    gui.press_keys("Down", "Down", "R")
    for driver in (gui, second):
        wait_until(
            lambda driver=driver: (
                [row.status for row in driver.window.table.rows[:2]] == ["accepted", "rejected"]
            )
        )


def test_a_verdict_that_was_not_saved_is_not_shown(gui, project, monkeypatch):
    review_queue = rank_queue(gui)
    gui.press_keys("A")
    monkeypatch.setattr(log, "_BUSY_TIMEOUT_S", 0)
    other_connection = sqlite3.connect(project.verdicts.path, isolation_level=None)
    other_connection.execute("BEGIN IMMEDIATE")
    gui.press_keys("R")
    assert (
        "Nothing was saved" in gui.window.banner.text.text()
        and "Saved" not in gui.window.status_bar.currentMessage()
    )
    assert gui.window.banner.height() < gui.window.camera.height() / 3
    assert (review_queue.current_index, gui.state.selection.selected.status) == (1, "unreviewed")
    other_connection.close()
    gui.press_keys("R")
    assert len(project.verdicts.get_active_verdicts()) == 2


def test_opening_another_dataset_closes_review_queue(gui, dataset_copy, tmp_path):
    review_queue = rank_queue(gui)
    gui.window.opener.open_dataset(dataset_copy, tmp_path / "second")
    gui.wait_until_idle()
    assert (
        review_queue.mode == "closed"
        and gui.state.frames.is_ready
        and gui.state.options.settings == LabelSettings()
        and not gui.failures
    )


def start_audit(gui):
    gui.press_keys("Ctrl+3")
    gui.window.review_queue.start_audit(12)
    wait_until(lambda: gui.window.review_queue.current is not None)
    return gui.window.review_queue


def test_queued_key_presses_judge_only_displayed_item(gui, project):
    rank_queue(gui)
    wait_until(lambda: gui.state.is_idle)
    for _ in range(4):
        gui.window.commands["accept"].trigger()
    assert len(project.verdicts.read_events()) == 1


def test_reranking_preserves_selection(gui):
    review_queue = rank_queue(gui)
    gui.press_keys("Down", "Down")
    selected = gui.state.selection.selected.label.id
    gui.state.options.update_settings(filter=PaperFilter())
    wait_until(lambda: not review_queue.is_busy)
    assert gui.state.selection.selected.label.id == selected


def test_audit_preserves_user_filter_and_other_verdicts(gui, project):
    gui.press_keys("Down", "R")
    start_audit(gui)
    gui.press_keys("Ctrl+Z", "Ctrl+1")
    assert len(project.verdicts.get_active_verdicts()) == 1
    gui.state.options.update_settings(filter=PaperFilter())
    assert start_audit(gui).audit.settings.filter == gui.state.options.settings.filter == PaperFilter()


def test_audit_verdicts_are_hidden_from_other_reviewers(gui, launch, project, simulated):
    start_audit(gui)
    gui.press_keys("R", "R")
    other = launch(simulated, project.folder, reviewer="colleague")
    other.press_keys("Ctrl+3")
    wait_until(lambda: other.window.review_queue.current is not None)
    assert (
        other.window.review_queue.current_index == 0 and other.state.selection.selected.status == "unreviewed"
    )


def test_accepting_a_corrected_label_keeps_the_correction(gui):
    gui.press_keys("Down", "Down", "C")
    gui.type_text("5")
    gui.press_keys("Return", "A")
    assert gui.state.selection.selected.label.radial_ground_mps == 5


def test_hiding_a_layer_deselects_its_label(gui):
    gui.press_keys("Down", "Down", "K")
    assert gui.state.selection.selected is None


def test_layer_enabled_by_selection_hides_with_one_key_press(gui):
    gui.window.workspaces.raise_dock("Labels")
    gui.press_keys("Down", "Down")
    label_id = gui.state.selection.selected.label.id
    gui.press_keys("K")
    gui.state.selection.select_label(label_id)
    assert gui.state.options.display.kept
    table = gui.window.findChild(LabelTable)
    assert table.rows[table.current] is gui.state.selection.selected
    gui.press_keys("K")
    assert not gui.state.options.display.kept


def test_a_large_import_ranks_the_queue_again(gui, project, monkeypatch):
    monkeypatch.setattr("dopplerlens.app.gui.state.review_queue._MAX_INCREMENTAL_EVENTS", 1)
    rank_queue(gui)
    review_queue = gui.window.review_queue
    count, judged = len(review_queue.items), [review_queue.items[index].label for index in (1, 2)]
    project.verdicts.record(judge(label, "accept") for label in judged)
    wait_until(lambda: len(review_queue.items) == count - 2)
    rank_queue(gui, verdict="accepted")
    assert [review_queue.get_status(item) for item in review_queue.items] == ["accepted"] * 2


def test_reopening_the_queue_keeps_the_position(gui):
    review_queue = rank_queue(gui)
    review_queue.select_item(5)
    gui.wait_until_idle()
    expected_id = review_queue.current.label.id
    gui.press_keys("Ctrl+1")
    gui.state.selection.clear_selection()
    assert (rank_queue(gui).current_index, review_queue.current.label.id) == (5, expected_id)


def test_import_with_replace_overrides_a_newer_verdict(gui, project, monkeypatch, tmp_path):
    label = find_kept_label(project)
    (tmp_path / "sheet.csv").write_text(f"id,verdict\n{label.id},reject\n")
    project.verdicts.record([judge(label, "accept")])
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(tmp_path / "sheet.csv"), ""))
    for action_name, expected_kind in (("import", "accept"), ("import_replace", "reject")):
        gui.window.commands[action_name].trigger()
        gui.wait_until_idle()
        assert ("replacing my verdicts" in gui.dialog.page.toPlainText()) == (action_name == "import")
        gui.press_keys("Return")
        assert [verdict.kind for verdict in project.verdicts.get_active_verdicts()[label.id]] == [
            expected_kind
        ]
