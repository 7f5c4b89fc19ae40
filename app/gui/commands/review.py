"""The Label, Object and Review menus: verdicts, the review queue, and verdict import and export."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtWidgets import QFileDialog, QWidget

from dopplerlens.app.gui.dialogs.base import TextDialog, save_report
from dopplerlens.app.gui.dialogs.corrections import CorrectionDialog, ObjectCorrectionDialog
from dopplerlens.app.gui.state.failure_cases import FailureCaseController
from dopplerlens.app.gui.state.frames import Frames, Playback
from dopplerlens.app.gui.state.inference import InferenceController
from dopplerlens.app.gui.state.object_review import ObjectReviewController
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.review_queue import ReviewQueueController
from dopplerlens.app.gui.state.selection import Selection
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.verdict_store import VerdictStore
from dopplerlens.app.gui.state.verdicts import VerdictController
from dopplerlens.app.gui.widgets import ActionRegistry
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.project import Project
from dopplerlens.core.review.object_decisions import VALUE_SOURCES, ObjectDecision
from dopplerlens.core.review.sheet_import import import_verdicts
from dopplerlens.core.review.status import compute_agreements
from dopplerlens.core.review.verdict_exchange import export_verdicts, merge_verdicts
from dopplerlens.core.utils.progress import Progress
from dopplerlens.core.utils.sheets import SHEET_PATTERNS
from dopplerlens.core.verdicts.application import create_manual_label
from dopplerlens.core.verdicts.schema import REJECT_REASONS, VerdictKind


def build_label_menu(
    actions: ActionRegistry,
    session: Session,
    selection: Selection,
    frames: Frames,
    verdict_controller: VerdictController,
    object_review: ObjectReviewController,
    inference: InferenceController,
    failure_cases: FailureCaseController,
    playback: Playback,
    correct_scene_answer: Callable[[str], None],
) -> None:
    window = actions.window
    add_action = partial(actions.add_action, "&Label")

    def submit_verdict(kind: VerdictKind, reason: str = "") -> None:
        if object_review.takes_label_keys:
            object_review.submit_decision(ObjectDecision(kind, reason=reason))
        else:
            verdict_controller.submit_verdict(kind, reason)

    def open_correction_dialog() -> None:
        if (case := failure_cases.case) and case.kind == "scene" and not selection.selected:
            correct_scene_answer(case.task.field)
        elif object_review.takes_label_keys:
            if object_review.current:
                ObjectCorrectionDialog(
                    window, object_review.current.title, object_review.submit_decision
                ).open()
        elif selected := verdict_controller.get_selected_label():
            playback.stop_playback()
            dialog = CorrectionDialog(
                window, selected.automatic, verdict_controller.create_recorder(selected.automatic)
            )
            if verdict_controller.scope != "label":
                dialog.setWindowTitle(f"{dialog.windowTitle()} and its {verdict_controller.scope}")
            dialog.open()

    def add_label() -> None:
        if (question := inference.question) and frames.current:
            label = create_manual_label(
                frames.current.labelled.frame, question.clip[-1].sensor, question.u, question.v
            )
            CorrectionDialog(window, label, verdict_controller.create_recorder(label)).open()
        else:
            session.show_message("Click the pixel for the new label first.")

    add_action("accept", "Accept", partial(submit_verdict, "accept"), "A", "check")
    add_action("reject", "Reject", partial(submit_verdict, "reject"), "R", "close")
    for number, reason in enumerate(REJECT_REASONS, 1):
        add_action(
            f"reject_{number}",
            f"Reject: {reason}",
            partial(submit_verdict, "reject", reason),
            str(number),
        )
    add_action("correct", "Correct…", open_correction_dialog, "C", "pencil-outline")
    add_action("unsure", "Unsure", partial(submit_verdict, "unsure"), "U", "help")
    add_action("scope", "Apply to object or track", verdict_controller.advance_scope, "O")
    add_action("add", "Add label at query pixel…", add_label, "N", "plus")
    actions.get_menu("&Label").addSeparator()
    add_action(
        "undo", "Undo", partial(failure_cases.undo_change, verdict_controller.undo_verdict), "Ctrl+Z", "undo"
    )
    add_action(
        "redo",
        "Redo",
        partial(failure_cases.redo_change, verdict_controller.redo_verdict),
        "Ctrl+Shift+Z",
        "redo",
    )


def build_object_menu(actions: ActionRegistry, object_review: ObjectReviewController) -> None:
    """Add the decisions on the queue's current object or, outside the object queue, on the pinned one."""
    add_action = partial(actions.add_action, "&Object")
    decisions = (
        ("accept_object", "Accept", ObjectDecision("accept"), "Shift+A", "check"),
        ("reject_object", "Reject", ObjectDecision("reject"), "Shift+R", "close"),
        (
            "reject_outliers",
            "Reject outliers",
            ObjectDecision("reject", outliers_only=True),
            "X",
            "filter-remove-outline",
        ),
        ("accept_outliers", "Accept outliers", ObjectDecision("accept", outliers_only=True), "Shift+X", ""),
    )
    for name, text, decision, key, icon_name in decisions:
        add_action(name, text, partial(object_review.submit_decision, decision), key, icon_name)
    for source, key in zip(VALUE_SOURCES, ("T", "Shift+B", "Shift+M"), strict=True):
        submit = partial(object_review.submit_decision, ObjectDecision("correct", value_source=source))
        action = add_action(f"take_{source}", f"Take the {source}'s value", submit, key, "pencil-outline")
        action.setIconText(source.capitalize())
    actions.get_menu("&Object").addSeparator()
    add_action(
        "range_start",
        "Start time range at this frame",
        partial(object_review.mark_range_limit, is_start=True),
        ",",
    )
    add_action(
        "range_end",
        "End time range at this frame",
        partial(object_review.mark_range_limit, is_start=False),
        ".",
    )
    add_action("range_clear", "Clear time range", partial(object_review.set_range, None))
    add_action("split_object", "Split at this frame", object_review.split_object, "/", "call-split")
    add_action("merge_objects", "Merge selected objects", object_review.merge_objects, "M", "call-merge")
    add_action("object_grid", "Thumbnail grid", lambda: None, "G", "view-grid-outline").setCheckable(True)


_REPLACE_TITLE = "Import review sheet, replacing my verdicts"
_VERDICT_FILE_FILTER = "Verdicts (*.json)"


def build_review_menu(
    actions: ActionRegistry,
    session: Session,
    options: Options,
    verdicts: VerdictStore,
    frames: Frames,
    review_queue: ReviewQueueController,
    open_workspace: Callable[[str], None],
) -> None:
    window = actions.window
    add_action = partial(actions.add_action, "&Review")

    def show_result(text: str) -> None:
        verdicts.refresh_events()
        TextDialog(window, "Verdicts", text).open()

    def run_file_task(
        title: str,
        file_filter: str,
        process_file: Callable[[Project, Path, Progress], str],
        *,
        is_export: bool = False,
    ) -> None:
        if (project := session.project) is None:
            return
        if is_export:
            name, _ = QFileDialog.getSaveFileName(window, title, "verdicts.json", file_filter)
        else:
            name, _ = QFileDialog.getOpenFileName(window, title, "", file_filter)
        if name:
            task = session.tasks.start_task(title, partial(process_file, project, Path(name)), show_result)
            task.confirm_on_quit = True
            if not is_export:
                verdicts.set_write_task(task)

    def import_sheet(project: Project, path: Path, progress: Progress, *, replace: bool = False) -> str:
        imported = import_verdicts(project, path, options.settings, progress, replace=replace)
        if imported.recorded:
            session.tasks.enqueue_call(verdicts.notify_saved)
        return imported.format_text(f"“{_REPLACE_TITLE}” in the Review menu")

    def export_verdict_file(project: Project, path: Path, progress: Progress) -> str:
        return f"Wrote {export_verdicts(project, path):,} events to {path}."

    def merge_verdict_file(project: Project, path: Path, progress: Progress) -> str:
        merged = merge_verdicts(project, path)
        hint = "\nTo resolve them, choose the verdict “conflict” in the queue." * bool(merged.conflicts)
        return f"{merged.text}{hint}\n\n{_format_agreement(project)}"

    def compare_reviewers() -> None:
        if project := session.project:
            session.tasks.start_task("Comparing reviewers", lambda _: _format_agreement(project), show_result)

    def show_summary() -> None:
        if project := session.project:
            session.tasks.start_task(
                "Computing the review summary",
                partial(_build_review_summary, project, frames.camera_settings),
                show_result,
            )

    add_action("explore", "Explore", partial(open_workspace, "Explore"), "Ctrl+1")
    add_action("queue", "Review queue by object", partial(review_queue.set_mode, "objects"), "Ctrl+2")
    add_action("label_queue", "Review queue by label", partial(review_queue.set_mode, "queue"), "Ctrl+L")
    add_action("audit", "Blind audit", partial(review_queue.set_mode, "audit"), "Ctrl+3")
    # "flick" is the name under which users' shortcut settings store this action.
    add_action("flick", "Toggle previous frame in crop", review_queue.toggle_previous_frame, "F", "compare")
    actions.get_menu("&Review").addSeparator()
    sheet_filter = f"Sheets ({SHEET_PATTERNS});;All files (*)"
    add_action(
        "import",
        "Import review sheet…",
        partial(run_file_task, "Import review sheet", sheet_filter, import_sheet),
    )
    add_action(
        "import_replace",
        f"{_REPLACE_TITLE}…",
        partial(run_file_task, _REPLACE_TITLE, sheet_filter, partial(import_sheet, replace=True)),
    )
    add_action(
        "hand_over",
        "Export verdicts…",
        partial(run_file_task, "Export verdicts", _VERDICT_FILE_FILTER, export_verdict_file, is_export=True),
    )
    add_action(
        "merge",
        "Merge verdicts…",
        partial(run_file_task, "Merge verdicts", _VERDICT_FILE_FILTER, merge_verdict_file),
    )
    add_action("summary", "Review summary", show_summary)
    add_action("agreement", "Inter-reviewer agreement", compare_reviewers)
    add_action(
        "review_report", "Save review report…", lambda: _save_review_report(window, session, options, frames)
    )


def _save_review_report(window: QWidget, session: Session, options: Options, frames: Frames) -> None:
    project = session.project
    settings = frames.camera_settings

    def save_review_html(project: Project, output_path: Path, progress: Progress) -> None:
        from dopplerlens.app.report import write_review_report

        write_review_report(project, output_path, settings, progress)

    if options.is_blind:
        session.show_message("A report would show the verdicts that the audit hides. Leave the audit first.")
    elif project:
        save_report(window, session, "review.html", partial(save_review_html, project))


def _build_review_summary(project: Project, settings: LabelSettings, progress: Progress) -> str:
    from dopplerlens.core.review.status import compute_review_status

    status = compute_review_status(project, project.label(settings, progress=progress))
    unresolved_ids = {"stale": status.stale, "conflict": status.conflicts}
    hints = [
        f"To review them again, choose the verdict “{name}” in the queue."
        for name, ids in unresolved_ids.items()
        if ids
    ]
    counts, *details = status.format_lines()
    return "\n".join([counts, *hints, *details])


def _format_agreement(project: Project) -> str:
    pairs = compute_agreements(project.verdicts.iter_multi_event_histories())
    return (
        "\n".join(f"{pair.text}." for pair in pairs)
        or "No label has been reviewed independently by two reviewers."
    )
