"""The pinned object, and the current frame's selected, hovered and highlighted labels."""

from collections.abc import Sequence

from PySide6.QtCore import QObject, Signal

from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.session import Session
from dopplerlens.core.verdicts.schema import ReviewedLabel


class Selection(QObject):
    label_changed = Signal()  # to another label, or to none
    changed = Signal()  # after `label_changed`, and when the selected label's verdict changes
    hover_changed = Signal()  # also when `highlighted_ids` changes
    pin_changed = Signal()

    def __init__(self, session: Session, options: Options) -> None:
        super().__init__(session)
        self._session = session
        self._options = options
        self.selected: ReviewedLabel | None = None
        self.pinned_track: str | None = None  # an object of the current scene, followed across frames
        self.hovered_id: str | None = None
        self.highlighted_ids: set[str] = set()  # such as the other labels in the scope of the next verdict
        self.is_painted = False  # whether a view has drawn `selected`; verdict keys are ignored until then
        self._rows: Sequence[ReviewedLabel] = ()
        options.blind_changed.connect(self.clear_selection)
        for signal in (options.blind_changed, session.project_closing):
            signal.connect(lambda: self.pin_track(None))

    @property
    def selected_id(self) -> str | None:
        return self.selected.label.id if self.selected else None

    def set_rows(self, rows: Sequence[ReviewedLabel]) -> None:
        """Set the labels that `select_label` can select."""
        self._rows = rows

    def select_label(self, label_id: str | None) -> None:
        """Select `label_id`, or nothing if it is None or not in the current frame."""
        row = next((row for row in self._rows if row.label.id == label_id), None) if label_id else None
        if row and self._options.preview_offset is not None:
            row = None
            self._session.show_message("Save or discard the calibration preview before you review labels.")
        if row is not self.selected:
            previous = self.selected
            self.selected = row
            if row is None or previous is None or row.label.id != previous.label.id:
                self.is_painted = False
                self.label_changed.emit()
            self.changed.emit()
            if row and not self._options.display.is_visible(row):  # a hidden label must not receive a verdict
                self._options.update_display(**{"kept" if row.label.kept else "filtered": True})

    def clear_selection(self) -> None:
        self.select_label(None)

    def pin_track(self, track: str | None) -> None:
        """Pin the object with the id `track`, or unpin for None. A blind audit pins nothing."""
        track = None if self._options.is_blind else track
        if track != self.pinned_track:
            self.pinned_track = track
            self.pin_changed.emit()

    def mark_painted(self) -> None:
        self.is_painted = True

    def set_hovered_id(self, label_id: str | None) -> None:
        if label_id != self.hovered_id:
            self.hovered_id = label_id
            self.hover_changed.emit()

    def reset_hover(self) -> None:
        """Clear `hovered_id` without emitting `hover_changed`, since a new frame repaints the views."""
        self.hovered_id = None

    def set_highlighted_ids(self, label_ids: set[str]) -> None:
        self.highlighted_ids = label_ids
        self.hover_changed.emit()
