"""Expand the rows of a sheet from `review queue --by object` into one row per label."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import duckdb

from dopplerlens.core.project import Project
from dopplerlens.core.review.object_decisions import (
    VALUE_SOURCES,
    ObjectDecision,
    ObjectLabel,
    create_object_verdicts,
)
from dopplerlens.core.review.object_queue import (
    MEMBER_COLUMNS,
    MEMBERS_FORMAT,
    OBJECT_SOURCE,
    decode_member,
    get_members_directory,
)
from dopplerlens.core.review.predictions import check_parquet_formats
from dopplerlens.core.review.verdict_sheets import (
    NOTE_WITHOUT_VERDICT,
    REJECT_REASON,
    UNKNOWN_COLUMNS,
    describe_dropped_value,
    parse_speed,
)
from dopplerlens.core.utils.database import build_parquet_source, connect, fetch_rows, load_rows
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.sheets import Row, RowError, is_blank
from dopplerlens.core.utils.tables import add_row_context
from dopplerlens.core.verdicts.pixel_verdicts import check_motion
from dopplerlens.core.verdicts.schema import is_relative_only

_DAMAGE_HINT = "Delete it, and write the queue again."
_UNKNOWN_OBJECT_MESSAGE = (
    "This project wrote no sheet with that object. Import it with the --project of `review queue`."
)


class ObjectRows:
    """The object rows of the sheet at `path`. `blank_count` is the count of those without a verdict."""

    def __init__(self, project: Project, path: Path) -> None:
        self._project = project
        self._path = path
        self.blank_count = 0

    def expand_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield the label rows of `rows`, and then a row for each label that an object row decides.

        Such a row has the number of its object's row.
        """
        decisions: dict[str, list[tuple[Row, ObjectDecision]]] = {}  # by object id
        for row in rows:
            is_object = row.cells["id"].lower().startswith(f"{OBJECT_SOURCE}:")
            row.cells[REJECT_REASON] = ""
            if not is_object:
                if column := next((name for name in ("apply_to", "value_from") if row.cells.get(name)), None):
                    raise RowError(self._path, row.number, describe_dropped_value(column))
                yield row
                continue
            with add_row_context(self._path, row.number):
                decision = _parse_decision(row.cells)
            if decision:
                decisions.setdefault(row.cells["id"].lower(), []).append((row, decision))
            else:
                self.blank_count += 1
        for object_id, members in self._read_members(list(decisions)):
            for row, decision in decisions.pop(object_id):
                with add_row_context(self._path, row.number):
                    label_rows = _create_label_rows(row, members, decision)
                yield from label_rows
        if decisions:
            row_number = min(pairs[0][0].number for pairs in decisions.values())
            raise RowError(self._path, row_number, _UNKNOWN_OBJECT_MESSAGE)

    def _read_members(self, object_ids: list[str]) -> Iterator[tuple[str, list[ObjectLabel]]]:
        """Yield each of `object_ids` that the project has saved, with its labels."""
        directory = get_members_directory(self._project)
        if not (object_ids and any(directory.glob("*.parquet"))):
            return
        check_parquet_formats(directory, MEMBERS_FORMAT, _DAMAGE_HINT)
        query = f"""SELECT DISTINCT ON (object_id, id) object_id, {", ".join(MEMBER_COLUMNS)}
            FROM {build_parquet_source(directory, "*")} SEMI JOIN requested_objects USING (object_id)
            ORDER BY object_id, time_s, id"""
        with connect() as database:
            rows = ({"object_id": object_id} for object_id in object_ids)
            load_rows(database, "requested_objects", {"object_id": "VARCHAR"}, rows)
            try:
                for object_id, member_rows in groupby(fetch_rows(database, query), itemgetter(0)):
                    yield object_id, [decode_member(row[1:]) for row in member_rows]
            except duckdb.Error as error:
                raise UserError(f"A file in {directory} is damaged. {_DAMAGE_HINT}") from error


def _parse_decision(cells: Mapping[str, Any]) -> ObjectDecision | None:
    """Return the decision in the `cells` of an object row, or None if it has no verdict."""
    scope, source, motion, start, end = (
        None if is_blank(cell := cells.get(name, "")) else cell.lower()
        for name in ("apply_to", "value_from", "motion", "start_s", "end_s")
    )
    radial_mps = parse_speed(cells["radial_ground_mps"])
    has_value = bool(source or motion) or radial_mps is not None
    if scope not in (None, "all", "outlier", "outliers"):
        raise UserError(f"{scope[:40]!r} is not a value of apply_to. Use all or outliers.")
    if source is not None and source not in VALUE_SOURCES:
        raise UserError(f"{source[:40]!r} is not a value of value_from. Use {', '.join(VALUE_SOURCES)}.")
    check_motion(motion)
    if cells["verdict"] is None:
        if has_value or scope:
            raise UserError("It has a value or apply_to, but no verdict. Give it one, or clear those cells.")
        if not is_blank(cells["note"]):
            raise UserError(NOTE_WITHOUT_VERDICT)
        return None
    if has_value != (cells["verdict"] == "correct") or (source and (motion or radial_mps is not None)):
        raise UserError(
            "The verdict correct, and no other, takes either value_from, or radial_ground_mps or motion."
        )
    return ObjectDecision(
        cells["verdict"],
        outliers_only=scope not in (None, "all"),
        range_s=(_parse_time_s(start or "-inf"), _parse_time_s(end or "inf")),
        value_source=source,
        radial_mps=radial_mps,
        motion=motion,
        note=cells["note"],
    )


def _parse_time_s(text: str) -> float:
    try:
        return float(text.removesuffix("s").replace(",", "."))
    except ValueError as error:
        raise UserError(
            f"{text[:40]!r} is not a time. Give start_s and end_s in seconds, as in 2.5."
        ) from error


def _create_label_rows(row: Row, members: list[ObjectLabel], decision: ObjectDecision) -> list[Row]:
    """Return a row with the cells of a label sheet for each label that `decision` applies to."""
    labels = {member.label.id: member.label for member in members}
    common_cells = row.cells | {"radial_ground_mps": "", "radial_relative_mps": "", "motion": ""}
    if UNKNOWN_COLUMNS in common_cells:  # a correction may equal the label's value, and is then no mistake
        common_cells[UNKNOWN_COLUMNS] = ""
    label_rows = []
    for verdict in create_object_verdicts([members], decision):
        cells = common_cells | {"id": verdict.label_id, REJECT_REASON: verdict.reason}
        cells |= {"u": str(verdict.judged_u), "v": str(verdict.judged_v)}
        if verdict.kind == "correct":
            column = (
                "radial_relative_mps" if is_relative_only(labels[verdict.label_id]) else "radial_ground_mps"
            )
            cells |= {column: str(verdict.speed_mps), "motion": verdict.motion or ""}
        label_rows.append(Row(row.number, cells))
    return label_rows
