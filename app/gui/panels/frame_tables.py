"""The tables of the current frame: its moving objects, and its labels with their exported answers."""

from collections.abc import Callable
from math import inf, isnan

from dopplerlens.app.gui.panels.text_table import Column, TableRow, TextTable
from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.selection import Selection
from dopplerlens.app.label_text import format_depth, format_label_name, format_pairs, format_status
from dopplerlens.app.rendering import colours
from dopplerlens.app.rendering.objects import ObjectShape, format_object_name
from dopplerlens.core.questions.prompts import build_question_pairs
from dopplerlens.core.questions.records import TARGET_TEXTS, format_speed
from dopplerlens.core.utils.formatting import UNKNOWN
from dopplerlens.core.verdicts.schema import ReviewedLabel

_LABEL_COLUMNS = (
    Column("Label", "front right #888"),
    Column("Status", "filtered: ambiguous"),
    Column("Depth, m", "", numeric=True),
    Column("Answers", "stationary · -88.88"),  # the velocity frame is added to the title
    Column("Object", ""),
)
_VELOCITY_FRAME_TEXTS = {"ground": "over ground", "relative": "relative"}
# The sort keys use automatic values, so that recording a verdict does not reorder the rows.
_LABEL_SORT_KEYS: tuple[Callable[[ReviewedLabel], tuple[float | str, ...]], ...] = (
    lambda row: (not row.automatic.kept, row.automatic.u or 0),
    lambda row: (row.automatic.reason or "",),
    lambda row: (row.label.depth_m or 0,),
    lambda row: (-abs(row.automatic.radial_ground_mps or 0),),
    lambda row: (row.label.track is None, row.label.track or ""),
)


_OBJECT_COLUMNS = (
    Column("Object", "Pedestrian #8888"),
    Column("Range, m", "", numeric=True),
    Column("Speed, m/s", "88.8 ±8.8", numeric=True),
    Column("Heading, °", "", numeric=True),
    Column("Radial, m/s", "", numeric=True),
    Column("Labels", ""),
)
_OBJECT_SORT_KEYS: tuple[Callable[[ObjectShape], float], ...] = (
    lambda shape: int(shape.track),
    lambda shape: shape.range_m,
    lambda shape: -shape.speed_mps,
    lambda shape: shape.heading_deg,
    lambda shape: shape.radial_relative_mps if isnan(shape.radial_ground_mps) else shape.radial_ground_mps,
    lambda shape: shape.pixel is None,
)
_OBJECT_TOOLTIP = (
    "Click to pin. The speed is over ground, with its standard deviation. "
    "The heading is anticlockwise from the ego vehicle's."
)


class ObjectTable(TextTable):
    """The radar's moving objects, with those in the image first. Clicking one pins it."""

    def __init__(self, selection: Selection, frames: Frames) -> None:
        super().__init__(_OBJECT_COLUMNS, self._build_row)
        self._selection = selection
        self._frames = frames
        self._sort_column = len(_OBJECT_COLUMNS) - 1
        self.shapes: list[ObjectShape] = []
        self._statuses_by_track: dict[str | None, list[str]] = {}
        self.row_clicked.connect(lambda index: selection.pin_track(self.shapes[index].track))
        self.title_clicked.connect(self._sort_by_column)
        frames.rows_changed.connect(self._populate_rows)
        selection.pin_changed.connect(self._sync_selection)

    def _sort_by_column(self, column_index: int) -> None:
        self._sort_column = column_index
        self._populate_rows()

    def _populate_rows(self) -> None:
        get_key = _OBJECT_SORT_KEYS[self._sort_column]
        self.shapes = sorted(
            self._frames.object_layer.shapes, key=lambda shape: inf if isnan(key := get_key(shape)) else key
        )
        self._statuses_by_track = {shape.track: [] for shape in self.shapes}
        for row in self._frames.rows:
            if row.label.source == "radar" and row.label.track in self._statuses_by_track:
                status = (
                    ("kept" if row.label.kept else "filtered") if row.status == "unreviewed" else row.status
                )
                self._statuses_by_track[row.label.track].append(status)
        is_tracking = self._frames.current is not None and self._frames.current.is_provisional
        self.empty_text = "Tracking…" if is_tracking else "The radar tracks no moving object in this frame."
        self.show_rows(len(self.shapes))
        self._sync_selection()

    def _sync_selection(self) -> None:
        tracks = [shape.track for shape in self.shapes]
        pinned_track = self._selection.pinned_track
        self.set_current(tracks.index(pinned_track) if pinned_track in tracks else -1)

    def _build_row(self, index: int) -> TableRow:
        shape = self.shapes[index]
        target = self._frames.label_target
        radial_mps = shape.radial_ground_mps if target == "ground" else shape.radial_relative_mps
        statuses = self._statuses_by_track[shape.track]
        status_text = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
        cells = (
            shape.name,
            f"{shape.range_m:.1f}",
            UNKNOWN if isnan(shape.speed_mps) else f"{shape.speed_mps:.1f} ±{shape.speed_std_mps:.1f}",
            UNKNOWN if isnan(shape.heading_deg) else f"{shape.heading_deg:+z.0f}".replace("-", "−"),
            UNKNOWN if isnan(radial_mps) else format_speed(radial_mps),
            status_text or ("" if shape.pixel else "outside the image"),
        )
        tooltip_text = f"{_OBJECT_TOOLTIP} The radial velocity is {TARGET_TEXTS[target]}."
        return TableRow(cells, colours.TEXT if shape.pixel else colours.MUTED, tooltip_text)


class LabelTable(TextTable):
    def __init__(self, options: Options, selection: Selection, frames: Frames) -> None:
        super().__init__(_LABEL_COLUMNS, self._build_row)
        self._options = options
        self._selection = selection
        self._frames = frames
        self._sort_column = 0
        self._is_in_view = False
        self._sorted_rows: list[ReviewedLabel] | None = None  # None until `rows` is next read
        self.row_clicked.connect(lambda index: frames.pick_label(self.rows[index].label.id))
        self.hovered.connect(
            lambda index: selection.set_hovered_id(self.rows[index].label.id if index >= 0 else None)
        )
        self.title_clicked.connect(self._sort_by_column)
        frames.rows_changed.connect(self._populate_rows)
        selection.changed.connect(self._sync_selection)

    @property
    def rows(self) -> list[ReviewedLabel]:
        """The ego speed, then the visible labels in the order of the sorted column."""
        if self._sorted_rows is None:
            visible_rows = filter(self._options.display.is_visible, self._frames.rows[1:])
            sort_key = _LABEL_SORT_KEYS[self._sort_column]
            self._sorted_rows = self._frames.rows[:1] + sorted(visible_rows, key=sort_key)
        return self._sorted_rows

    def set_in_view(self, is_in_view: bool) -> None:
        """Show rows only while the table is in view, which keeps frame steps fast."""
        self._is_in_view = is_in_view
        self._populate_rows()

    def move_selection(self, row_offset: int) -> None:
        if self.rows and self._frames.is_ready:
            self.row_clicked.emit(min(max(self._find_selected_index() + row_offset, 0), len(self.rows) - 1))

    def _sort_by_column(self, column_index: int) -> None:
        self._sort_column = column_index
        self._populate_rows()

    def _populate_rows(self) -> None:
        self._sorted_rows = None
        title = f"Answers, m/s {_VELOCITY_FRAME_TEXTS[self._frames.label_target]}"
        self.columns[3] = _LABEL_COLUMNS[3]._replace(title=title)
        self.show_rows(len(self.rows) if self._is_in_view else 0)
        self._sync_selection()

    def _sync_selection(self) -> None:
        if self._is_in_view:
            self.set_current(self._find_selected_index())

    def _find_selected_index(self) -> int:
        return next((index for index, row in enumerate(self.rows) if row is self._selection.selected), -1)

    def _build_row(self, index: int) -> TableRow:
        assert self._frames.current
        row = self.rows[index]
        pairs = build_question_pairs(row.label, self._frames.current.clip, self._frames.label_target)
        answers = " · ".join(pair.answer for pair in pairs)
        tooltip_text = format_pairs(pairs)
        cells = (
            format_label_name(row.label),
            format_status(row),
            format_depth(row.label),
            answers,
            format_object_name(row.label.object_class or "object", row.label.track)
            if row.label.track
            else "",
        )
        return TableRow(
            cells,
            colours.TEXT if row.label.kept else colours.MUTED,
            tooltip_text or "This label has no known value, so it yields no question.",
        )
