"""The table importer, which parses a sheet or a Parquet file with a column schema.

Both formats are read as text, so each column needs only one parser. Errors name the file and the row.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from dopplerlens.core.utils.database import (
    PARQUET_ERRORS,
    Connection,
    build_file_source,
    check_parquet,
    connect,
    fetch_rows,
    is_parquet,
    load_rows,
    make_parquet_error,
    run_with_progress,
)
from dopplerlens.core.utils.errors import DatasetError, UserError, is_disk_full
from dopplerlens.core.utils.files import expand_user_path
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.core.utils.sheets import Row, RowError, Sheet, is_blank, normalize_column_name, open_sheet

_ROWS_PER_PROGRESS_REPORT = 10_000

Parser = Callable[[str], Any]  # returns a cell's value, or raises `UserError`


class SqlParser(NamedTuple):
    """A column's parser as SQL over the cell's text, for `Table.load_values`."""

    value_type: str
    value: str
    is_exact: str  # true only where `value` equals the result of `Column.parse`


class Column(NamedTuple):
    """One column of a `Schema`."""

    name: str  # normalized by `normalize_column_name`
    parse: Parser | None = None  # `None` keeps the text. A column that the table lacks is parsed from "".
    required: bool = False
    sql: SqlParser | None = None


@dataclass(frozen=True)
class Schema:
    """The columns that an import reads, with their parsers and a check of each whole row."""

    columns: Sequence[Column]
    progress_stage: str = "Reading rows"
    check_row: Callable[[Mapping[str, Any]], None] | None = None  # raises `UserError` for inconsistent values
    check_row_sql: str = "true"  # over the parsed values; true only where `check_row` passes

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def required_names(self) -> list[str]:
        return [column.name for column in self.columns if column.required]


@dataclass(frozen=True)
class Table:
    """A sheet or a Parquet file whose header has been read."""

    path: Path
    columns: list[str]  # the header, normalized by `normalize_column_name`
    sheet: Sheet | None  # `None` for a Parquet file

    def rename_columns(self, columns: list[str]) -> "Table":
        """Return this table with the header `columns`."""
        return Table(self.path, columns, replace(self.sheet, columns=columns) if self.sheet else None)

    def read_rows(self, schema: Schema, progress: Progress = ignore_progress) -> Iterator[Row]:
        """Yield each non-empty row, with the parsed value of every column in `schema`."""
        return self._parse_rows(self._read_text_rows(schema), schema, progress)

    def load_values(self, database: Connection, table_name: str, schema: Schema, progress: Progress) -> None:
        """Create `table_name` with each row's `number` and the values that `read_rows` would yield.

        Python needs minutes for millions of rows. So DuckDB parses every row on which each column's
        `SqlParser` is exact, as on a program's output, and Python parses only the rest.
        """
        parsers = {column.name: column.sql for column in schema.columns if column.sql}
        present_columns = [name for name in schema.names if name in self.columns]
        values = (
            f"{parser.value if name in present_columns else f'NULL::{parser.value_type}'} AS {name}"
            for name, parser in parsers.items()
        )
        statement = f"""CREATE TABLE {table_name} AS
            SELECT * EXCLUDE (is_exact)
                REPLACE (if(is_exact AND {schema.check_row_sql}, NULL, texts) AS texts)
            FROM (
                SELECT number, {", ".join(values)}, struct_pack({", ".join(present_columns)}) AS texts,
                    {" AND ".join(f"({parsers[name].is_exact})" for name in present_columns)} AS is_exact
                FROM cells)"""
        with self._create_text_table(database, schema, present_columns, progress):
            run_with_progress(database, {statement: 1}, schema.progress_stage, progress)[0].result()
            query = f"SELECT number, unnest(texts) FROM {table_name} WHERE texts NOTNULL"
            rows = self._parse_rows(
                self._fetch_text_rows(database, query, schema, present_columns), schema, progress
            )
            types = {"number": "BIGINT"} | {name: parser.value_type for name, parser in parsers.items()}
            load_rows(
                database, "parsed", types, (cells | {"number": row_number} for row_number, cells in rows)
            )
        database.execute(
            f"""DELETE FROM {table_name} WHERE texts NOTNULL; ALTER TABLE {table_name} DROP texts;
            INSERT INTO {table_name} BY NAME FROM parsed; DROP TABLE parsed"""
        )

    def _parse_rows(self, rows: Iterable[Row], schema: Schema, progress: Progress) -> Iterator[Row]:
        parsers = [(column.name, column.parse) for column in schema.columns if column.parse]
        for row_count, row in enumerate(rows, 1):
            if row_count % _ROWS_PER_PROGRESS_REPORT == 0:
                progress(schema.progress_stage, 0)
            cells = row.cells
            try:
                for name, parse in parsers:
                    cells[name] = parse(cells[name])
                if schema.check_row:
                    schema.check_row(cells)
            except UserError as error:  # `add_row_context` would add 20% to the run time
                raise RowError(self.path, row.number, error) from error
            yield row

    def _read_text_rows(self, schema: Schema) -> Iterator[Row]:
        if self.sheet:
            yield from self.sheet.read_rows(schema.required_names, schema.names)
            return
        present_columns = [name for name in schema.names if name in self.columns]
        with connect() as database, self._query_parquet(database, present_columns) as query:
            yield from self._fetch_text_rows(database, query, schema, present_columns)

    def _fetch_text_rows(
        self, database: Connection, query: str, schema: Schema, present_columns: Sequence[str]
    ) -> Iterator[Row]:
        """Yield the rows of `query`, which selects a row number and then `present_columns`."""
        blank_cells = dict.fromkeys(schema.names, "")
        for row_number, *cells in fetch_rows(database, query):
            if None in cells:  # corrupt statistics declared no NULL, so DuckDB skipped `coalesce`
                raise make_parquet_error(self.path)
            yield Row(row_number, blank_cells | dict(zip(present_columns, cells, strict=True)))

    @contextmanager
    def _query_parquet(self, database: Connection, names: Sequence[str]) -> Iterator[str]:
        """Yield a query for each row's `number` and text. A read error in the block becomes a `UserError`."""
        check_parquet(database, self.path)
        text_expressions = (
            f'''trim(coalesce(#{self.columns.index(name) + 1}::VARCHAR, '')) AS "{name}"''' for name in names
        )
        try:
            yield (
                f"SELECT row_number() OVER () AS number, {', '.join(text_expressions)} FROM "
                f"{build_file_source(self.path)}"
            )
        except PARQUET_ERRORS as error:
            if is_disk_full(error) or isinstance(error, duckdb.OutOfMemoryException):
                raise
            raise make_parquet_error(self.path) from error

    @contextmanager
    def _create_text_table(
        self, database: Connection, schema: Schema, present_columns: Sequence[str], progress: Progress
    ) -> Iterator[None]:
        """Provide the table `cells`, with each row's `number` and text, within the block.

        A sheet's syntax error is raised after the block, which may find an error in an earlier row.
        """
        if self.sheet is None:
            with self._query_parquet(database, present_columns) as query:
                database.execute(f"CREATE VIEW cells AS {query}")
                yield
            database.execute("DROP VIEW cells")
            return
        errors: list[UserError] = []

        def read_until_error() -> Iterator[object]:
            try:
                for row_number, cells in self._read_text_rows(schema):
                    if row_number % _ROWS_PER_PROGRESS_REPORT == 0:
                        progress(schema.progress_stage, 0)
                    yield {"number": row_number, **cells}
            except UserError as error:
                errors.append(error)

        types = {"number": "BIGINT"} | dict.fromkeys(present_columns, "VARCHAR")
        load_rows(database, "cells", types, read_until_error())
        yield
        database.execute("DROP TABLE cells")
        if errors:
            raise errors[0]


def open_table(path: Path, schema: Schema, alternative_columns: Sequence[str] = ()) -> Table:
    """Return the table whose header has the required columns, or else one of `alternative_columns`."""
    headers = [schema.required_names, *([name] for name in alternative_columns)]
    if not is_parquet(path := expand_user_path(path)):
        sheet = open_sheet(path, *headers)
        return Table(path, sheet.columns, sheet)
    with connect() as database:
        try:
            columns = list(
                map(normalize_column_name, database.sql(f"FROM {build_file_source(path)}").columns)
            )
        except PARQUET_ERRORS as error:
            raise make_parquet_error(path) from error
    if not any(set(header).issubset(columns) for header in headers):
        missing_columns = [name for name in schema.required_names if name not in columns]
        raise UserError(
            f"{path.name} needs the column{'s' * (len(missing_columns) > 1)} {', '.join(missing_columns)}."
        )
    return Table(path, columns, None)


@contextmanager
def add_row_context(path: Path, row_number: int) -> Iterator[None]:
    """Turn a `UserError` raised in the block into a `RowError`."""
    try:
        yield
    except UserError as error:
        raise RowError(path, row_number, error) from error


def allow_blank(parse: Parser, default: object = None) -> Parser:
    """Return a parser that returns `default` for a blank cell, such as "" or "n/a"."""
    return lambda cell: default if not cell or is_blank(cell) else parse(cell)


def parse_text(cell: str) -> str:
    """Return `cell` without the apostrophe that `write_table` puts before a formula character."""
    return cell[1:] if cell[:2] in ("'-", "'+", "'=", "'@") else cell


def parse_frame_id(cell: str) -> str:
    if not cell:
        raise UserError("It names no frame.")
    return parse_text(cell)


def parse_fraction(cell: str) -> float | None:
    """Return the value of text such as 0.8, 0,8 or 80%, or `None` unless it is a number from 0 to 1."""
    with suppress(ValueError):
        fraction = float(cell.removesuffix("%").replace(",", ".")) / (100 if "%" in cell else 1)
        return fraction if 0 <= fraction <= 1 else None
    return None


def locate_frames[Location](
    frame_ids: Iterable[str], locate_frame: Callable[[str], Location], progress: Progress = ignore_progress
) -> tuple[dict[str, Location], dict[str, str]]:
    """Return, by frame id, the results of `locate_frame`, and the error messages of unknown frames."""
    locations = {}
    errors = {}
    distinct_ids = dict.fromkeys(frame_ids)
    for index, frame_id in enumerate(distinct_ids):
        progress("Finding frames", index / len(distinct_ids))
        try:
            locations[frame_id] = locate_frame(frame_id)
        except DatasetError as error:
            errors[frame_id] = str(error)[:300]
    return locations, errors


@dataclass(frozen=True)
class DuplicateCheck:
    """Allows rows with the same key only if they have the same value."""

    path: Path
    key_noun: str  # for the error message, such as "label"
    value_noun: str  # such as "verdict"
    _first_rows: dict[Hashable, tuple[int, object]] = field(default_factory=dict)

    def add_row(self, row_number: int, key: Hashable, value: object) -> bool:
        """Return whether `key` is new. Raise `RowError` if an earlier row gave it another `value`."""
        first_number, first_value = self._first_rows.setdefault(key, (row_number, value))
        if first_number != row_number and first_value != value:
            raise self._make_error(row_number, first_number)
        return first_number == row_number

    def delete_duplicates(self, database: Connection, table_name: str, key_column: str) -> None:
        """Check a table from `Table.load_values`, and keep only the first row of each key."""
        value_columns = sorted(set(database.table(table_name).columns) - {"number", key_column})
        value = f"row({', '.join(value_columns)})"
        key_hash = f"hash({key_column})"
        mismatches = database.execute(
            f"""CREATE TABLE duplicates AS
            SELECT number, first(number) OVER earlier AS first_number,
                {value} IS DISTINCT FROM first({value}) OVER earlier AS differs
            FROM {table_name}
            WHERE {key_hash} IN (SELECT {key_hash} FROM {table_name} GROUP BY 1 HAVING count(*) > 1)
            WINDOW earlier AS (PARTITION BY {key_column} ORDER BY number)
            QUALIFY row_number() OVER earlier > 1;
            DELETE FROM {table_name} WHERE number IN (SELECT number FROM duplicates);
            SELECT number, first_number FROM duplicates WHERE differs ORDER BY number LIMIT 1"""
        ).fetchall()
        if mismatches:
            raise self._make_error(*mismatches[0])
        database.execute("DROP TABLE duplicates")

    def _make_error(self, row_number: int, first_number: int) -> RowError:
        cause = f"Row {first_number} gives the same {self.key_noun} another {self.value_noun}."
        return RowError(self.path, row_number, cause)
