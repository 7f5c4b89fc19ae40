from support.driver import wait_until

from dopplerlens.app.gui.dialogs.base import EvidenceDialog
from dopplerlens.core.jobs import control


def test_preview_train_load_query_probe_and_free_text_question(gui, project, tiny_model):
    window, inference_controller = gui.window, gui.window.inference
    gui.press_keys("Right", "Ctrl+T")
    dialog = gui.dialog
    dialog.model.setCurrentIndex(1)
    dialog.overrides_edit.setText(f"base='{tiny_model}' marker = arrow steps=2 scored=2")
    assert "train star" in dialog.command_text and "--set marker=arrow" in dialog.command_text
    dialog.preview.click()
    wait_until(lambda: dialog.findChild(EvidenceDialog), 90)
    example = dialog.findChild(EvidenceDialog)
    preview_text = example.transcript.toPlainText()
    assert len(example.images) == 2 and preview_text.count("<|im_end|>") == 6
    example.close()
    gui.click(dialog.start_button)
    assert control.wait_for_job(project.folder / "runs" / "run-1").state == "finished"
    wait_until(lambda: window.jobs.selected_status and window.jobs.selected_status.has_model)

    gui.click(window.jobs_panel.buttons["load_job_model"])
    wait_until(lambda: inference_controller.prepare_future and inference_controller.prepare_future.done(), 90)
    gui.click_pixel(160, 110)
    wait_until(lambda: inference_controller.answer)
    assert (
        inference_controller.answer.exchanges[2].prompt in preview_text
        and not inference_controller.answer.untuned
    )
    assert "Moving probability" in window.inspector.answers.uncertainty_label.text()
    gui.press_keys("P")
    gui.click(window.inspector.follow_up.field)
    gui.type_text("is it a bus")
    gui.press_keys("Return")
    wait_until(lambda: "running…" not in window.follow_ups.replies.values())
    assert (
        len(window.follow_ups.replies) == 4 and "Time reversed" in window.inspector.follow_up.replies.text()
    )
    assert not project.verdicts.read_events()  # typing "a" and "u" triggered no verdict shortcut
    gui.press_keys("Right")
    assert not window.follow_ups.replies and not gui.failures
