"""The review queue or audit sample as a table, with its filters."""

from PySide6.QtCore import Qt
from PySide6.QtGui import QRegularExpressionValidator
from PySide6.QtWidgets import QCheckBox, QGridLayout, QLineEdit, QPushButton, QSpinBox, QTabBar, QWidget

from dopplerlens.app.gui.panels.object_panels import ObjectList
from dopplerlens.app.gui.panels.text_table import Column, TableRow, TextTable
from dopplerlens.app.gui.state.object_review import ObjectReviewController
from dopplerlens.app.gui.state.review_queue import ReviewMode, ReviewQueueController
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.widgets import (
    ActionRegistry,
    ValueComboBox,
    create_action_button,
    create_column,
    create_label,
    create_row,
    wrap_layout,
)
from dopplerlens.app.label_text import STATUS_SYMBOLS
from dopplerlens.app.rendering import colours
from dopplerlens.core.review.audit import MAX_AUDIT_SIZE, MIN_AUDIT_SIZE
from dopplerlens.core.review.queue import REASONS
from dopplerlens.core.verdicts.schema import REJECT_REASONS, STATUSES

_TAB_TITLES: dict[ReviewMode, str] = {"objects": "Objects", "queue": "Labels", "audit": "Audit"}
_MODES = tuple(_TAB_TITLES)
_COLUMNS = (Column("", "✎"), Column("Score", "", numeric=True), Column("Reason", ""))
_AUDIT_COLUMNS = (Column("", "✎"), Column("No.", "8888", numeric=True), Column("Scene", ""))
_SHORTCUT_LABELS = {
    **{name: name for name in ("accept", "reject")},
    **{f"reject_{number}": reason for number, reason in enumerate(REJECT_REASONS, 1)},
    **{name: name for name in ("correct", "unsure", "undo")},
    "flick": "previous frame",  # the stored name of "Toggle previous frame in crop"
    "scope": "apply to object",
}
_OBJECT_SHORTCUT_LABELS = {
    **{name: name for name in ("accept", "reject")},
    "reject_outliers": "reject outliers",
    "take_track": "track's value",
    "range_start": "range start",
    "range_end": "range end",
    "split_object": "split",
    "merge_objects": "merge",
    "undo": "undo",
}
_SEED_TOOLTIP = "The same seed, filter and camera give the same sample. A smaller size gives a subset of it."
_NO_AUDIT_MESSAGE = "An audit is a blind review of a random sample. It estimates the label error rate."


class ReviewQueuePanel(QWidget):
    def __init__(
        self,
        session: Session,
        review_queue: ReviewQueueController,
        object_review: ObjectReviewController,
        actions: ActionRegistry,
    ) -> None:
        super().__init__()
        self._session = session
        self._review_queue = review_queue
        self._object_review = object_review
        self.tabs = QTabBar(expanding=False, drawBase=False)
        for mode in _MODES:
            self.tabs.addTab(_TAB_TITLES[mode])
        self.tabs.tabBarClicked.connect(
            lambda index: review_queue.set_mode(_MODES[index]) if index >= 0 else None
        )
        self.scene = ValueComboBox("Scene or split", lambda names: review_queue.update_filter(scenes=names))
        self.condition = ValueComboBox("Condition", lambda name: review_queue.update_filter(condition=name))
        self.reason = ValueComboBox("Reason", lambda reason: review_queue.update_filter(reason=reason))
        self.verdict = ValueComboBox("Verdict", lambda verdict: review_queue.update_filter(verdict=verdict))
        self.motion = ValueComboBox("Motion class", lambda kind: review_queue.update_filter(motion=kind))
        self.label_set = ValueComboBox("A set saved under Evaluate", review_queue.open_named_set)
        self.boxes = QCheckBox("Rank with boxes")
        self.images = QCheckBox("Only with images")
        self.boxes.clicked.connect(lambda checked: review_queue.update_filter(use_boxes=checked))
        self.images.clicked.connect(lambda checked: review_queue.update_filter(needs_image=checked))
        grid = QGridLayout()
        grid.setContentsMargins(0, 0, 0, 0)
        grid.setSpacing(4)
        for index, combo_box in enumerate((self.scene, self.condition, self.verdict, self.motion)):
            combo_box.set_flexible_width()
            grid.addWidget(combo_box, index // 2, index % 2)
        self.reason.set_flexible_width()
        self.label_set.set_flexible_width()
        self._filters = wrap_layout(
            create_column(self.label_set, grid, self.reason, create_row(self.boxes, self.images, None))
        )
        self.size_box = QSpinBox(minimum=MIN_AUDIT_SIZE, maximum=MAX_AUDIT_SIZE, suffix=" labels")
        self.size_box.setValue(200)
        self.seed = QLineEdit(placeholderText="Random seed")
        self.new_sample_button = QPushButton("New sample")
        self.seed.setToolTip(_SEED_TOOLTIP)
        self.seed.setValidator(QRegularExpressionValidator(r"\s*[0-9]{0,18}\s*", self))
        self.new_sample_button.clicked.connect(self._start_audit)
        self._sampling_controls = wrap_layout(create_row(self.size_box, self.seed, self.new_sample_button))
        self.summary = create_label(role="muted")
        self.table = TextTable(_COLUMNS, self._build_row)
        self.summary.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)  # for the seed
        self.table.row_clicked.connect(review_queue.select_item)
        self.object_list = ObjectList(review_queue, object_review)
        self.grid_button = create_action_button(actions["object_grid"])
        actions["object_grid"].toggled.connect(self.object_list.show_grid)
        self._actions = actions
        self.shortcuts_label = create_label(role="muted")
        self.setLayout(
            create_column(
                create_row(self.tabs, None, self.grid_button),
                self._filters,
                self._sampling_controls,
                self.summary,
                self.table,
                self.object_list,
                self.shortcuts_label,
                margin=4,
            )
        )
        for name in _SHORTCUT_LABELS | _OBJECT_SHORTCUT_LABELS:
            actions[name].changed.connect(self._show_shortcuts)
        self._show_shortcuts()
        review_queue.changed.connect(self._refresh_widgets)
        review_queue.current_changed.connect(self._sync_position)
        object_review.current_changed.connect(self._sync_position)

    def _start_audit(self) -> None:
        self.table.setFocus()  # a focused spin box would capture the verdict shortcuts
        self._review_queue.start_audit(
            self.size_box.value(), int(seed) if (seed := self.seed.text().strip()) else None
        )

    def _show_shortcuts(self) -> None:
        labels = _OBJECT_SHORTCUT_LABELS if self._review_queue.mode == "objects" else _SHORTCUT_LABELS
        keys = {label: self._actions[name].shortcut().toString() for name, label in labels.items()}
        # Non-breaking spaces keep each key on the same line as its label.
        self.shortcuts_label.setText(
            "    ".join(f"{key} {label}".replace(" ", "\xa0") for label, key in keys.items() if key)
        )

    def _refresh_widgets(self) -> None:
        review_queue = self._review_queue
        is_audit = self._review_queue.mode == "audit"
        if review_queue.mode != "closed":
            self.tabs.setCurrentIndex(_MODES.index(review_queue.mode))
            self._filters.setVisible(not is_audit)
            self._sampling_controls.setVisible(is_audit)
            self.table.setVisible(review_queue.mode != "objects")
            self.object_list.setVisible(review_queue.mode == "objects")
            self.grid_button.setVisible(review_queue.mode == "objects")
            self._populate_filters()
            self._show_shortcuts()
        self.table.columns = list(_AUDIT_COLUMNS if is_audit else _COLUMNS)
        empty_message = _NO_AUDIT_MESSAGE if is_audit else "No labels match. Change a filter above."
        self.table.empty_text = "Working…" if review_queue.is_busy else empty_message
        self.table.show_rows(len(review_queue.items))
        if is_audit:
            audit = review_queue.audit
            estimate = review_queue.error_estimate
            self.summary.setText(
                f"{audit.text} Seed {audit.seed}.\n{estimate.text}" if audit and estimate else ""
            )
        self._sync_position()

    def _populate_filters(self) -> None:
        assert self._session.project
        scenes = self._session.project.dataset.scenes
        queue_filter = self._review_queue.queue_filter
        names = [*sorted({scene.split for scene in scenes}), *(scene.name for scene in scenes)]
        conditions = sorted({condition for scene in scenes for condition in scene.conditions})
        self.scene.set_options({"Any scene": ()} | {name: (name,) for name in names}, queue_filter.scenes)
        self.condition.set_options(
            {"Any condition": None} | {name: name for name in conditions}, queue_filter.condition
        )
        self.reason.set_options(
            {"Any reason": None} | {text: name for name, text in REASONS.items()}, queue_filter.reason
        )
        self.verdict.set_options(
            {"Any verdict": None} | {name: name for name in STATUSES}, queue_filter.verdict
        )
        self.motion.set_options(
            {"Any motion": None, "moving": "moving", "stationary": "stationary"}, queue_filter.motion
        )
        sets = {f"Set: {saved_set.name}": saved_set for saved_set in self._review_queue.named_sets}
        self.label_set.set_options(
            {"All labels": None} | sets,
            sets.get(f"Set: {queue_filter.label_set}") if queue_filter.label_set else None,
        )
        self.label_set.setVisible(bool(sets))
        self.images.setEnabled(queue_filter.label_set is None)
        self.boxes.setChecked(queue_filter.use_boxes)
        self.boxes.setEnabled(self._session.project.dataset.has_boxes)
        self.images.setChecked(queue_filter.needs_image and queue_filter.label_set is None)

    def _sync_position(self) -> None:
        review_queue = self._review_queue
        self.table.set_current(review_queue.current_index)
        if review_queue.mode in ("objects", "queue"):
            items = review_queue.objects or review_queue.items
            index = self._object_review.current_index if review_queue.objects else review_queue.current_index
            position = f"Item {index + 1:,} of {len(items):,}"
            remaining_errors = review_queue.remaining_errors
            lines = [position, *([remaining_errors.text] if remaining_errors else []), *review_queue.warnings]
            self.summary.setText("\n".join(lines) if items else "")

    def _build_row(self, index: int) -> TableRow:
        item = self._review_queue.items[index]
        status = self._review_queue.get_status(item)
        has_doppler = self._session.project and self._session.project.dataset.has_unambiguous_doppler
        default_reason = "No check flagged this label" if has_doppler else "No radar velocity to compare with"
        cells = (f"{item.suspicion:.2f}", item.reasons[0] if item.reasons else default_reason)
        if self._review_queue.mode == "audit":
            cells = (str(index + 1), item.label.scene)
        speed_note = ["Speeds are over ground."] if item.reasons else []
        colour = colours.TEXT if status == "unreviewed" else colours.MUTED
        return TableRow(
            (STATUS_SYMBOLS.get(status, ""), *cells),
            colour,
            "\n".join([item.label.scene, status, *item.reasons, *speed_note]),
        )
