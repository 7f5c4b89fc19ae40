"""DuckDB helpers: connections, SQL quoting, cancellable statements, and Parquet and CSV I/O."""

import glob
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from itertools import batched, chain
from pathlib import Path
from typing import Any
from uuid import uuid4

import duckdb
import msgspec

from dopplerlens.core.utils.errors import DiskFullError, UserError, is_disk_full
from dopplerlens.core.utils.files import create_temporary_directory
from dopplerlens.core.utils.input_limits import MAX_ROWS, MAX_TABLE_BYTES, format_size_limit
from dopplerlens.core.utils.progress import Progress

Connection = duckdb.DuckDBPyConnection

_ROWS_PER_INSERT = 10_000
_ROWS_PER_FETCH = 5_000  # limits how long one call holds the GIL
_BASE_MEMORY_MB = 700  # the limit before spilling is this, plus the next for each thread
_MEMORY_PER_THREAD_MB = 150
_MAX_SPILLING_THREADS = 4
_FREE_TEXT_COLUMNS = ("scene", "frame", "camera", "note", "reviewer")  # escaped in CSV output
# `CASE` branches that yield an apostrophe for a formula's first character. DuckDB would turn an `IN` list
# into a join, and then write the rows in any order.
_FORMULA_ESCAPE_CASES = " ".join(f"WHEN {ord(character)} THEN ''''" for character in "\t\r+-=@")

# `ValueError` and `RuntimeError` are raised when a corrupt name or message is not valid UTF-8.
PARQUET_ERRORS = (duckdb.Error, ValueError, RuntimeError)


# Creating a database takes about 20 ms, which is longer than most queries, so `connect` reuses them.
_idle_databases: deque[Connection] = deque(maxlen=4)
# Replaces the catalog, and restores every global setting that a caller of `connect` changes.
_RESET_SQL = """ATTACH ':memory:' AS {new_catalog}; USE {new_catalog}; DETACH {old_catalog};
    SET temp_directory = ''; RESET max_temp_directory_size; RESET memory_limit; RESET disabled_optimizers;
    SET threads = 1"""  # an idle database has no background threads, so the process can fork


def create_database() -> Connection:
    """Return a new in-memory database with extension downloads and disk spilling disabled."""
    config: dict[str, Any] = {"autoinstall_known_extensions": False, "temp_directory": ""}
    database = duckdb.connect(config=config | {"enable_external_file_cache": False})
    database.execute("SET enable_progress_bar = false")
    return database


@contextmanager
def connect(threads: int | None = None) -> Iterator[Connection]:
    """Yield exclusive use of an empty database, configured as by `create_database`.

    The connection and its cursors are closed on exit. `threads` defaults to the CPU count.
    """
    try:
        database = _idle_databases.pop()
    except IndexError:
        database = create_database()
    try:
        with database.cursor() as connection:
            threads_sql = f"SET threads = {threads}" if threads else "RESET threads"
            connection.execute(f"{threads_sql}; SET enable_progress_bar = false")
            yield connection
    finally:
        _release_database(database)


def _release_database(database: Connection) -> None:
    """Reset `database` for reuse. Close it instead if it has spilled to disk or had a fatal error."""
    try:
        ((catalog,),) = database.execute("SELECT current_database()").fetchall()
        database.execute(_RESET_SQL.format(old_catalog=catalog, new_catalog=f"catalog_{uuid4().hex}"))
    except duckdb.Error:
        database.close()
    else:
        _idle_databases.append(database)


@contextmanager
def enable_disk_spilling(database: Connection, directory: Path) -> Iterator[None]:
    """Limit the memory of `database`, and let it spill to a temporary directory in `directory`.

    The settings persist after the block. DuckDB creates the temporary directory on demand and deletes it on
    closing. If `directory` is read-only, the settings are unchanged. A full disk in the block raises
    `DiskFullError`.
    """
    ((spill_directory, threads),) = database.execute(
        "SELECT current_setting('temp_directory'), current_setting('threads')"
    ).fetchall()
    if not spill_directory:
        with suppress(OSError):
            with create_temporary_directory(directory) as temporary_directory:
                database.execute(f"SET temp_directory = {to_sql_literal(temporary_directory)}")
            threads = min(threads, _MAX_SPILLING_THREADS)
            database.execute(
                f"""SET threads = {threads};
                SET memory_limit = '{_BASE_MEMORY_MB + threads * _MEMORY_PER_THREAD_MB} MB';
                SET max_temp_directory_size = '1000 TB'"""  # so that a full disk is reported as one
            )
    try:
        yield
    except duckdb.Error as error:
        if is_disk_full(error):
            raise DiskFullError(f"The disk of {directory} is full. Free some space and try again.") from error
        raise


def to_sql_literal(text: str | Path) -> str:
    """Return an SQL string literal."""
    return "'" + str(text).replace("'", "''") + "'"


def build_glob_literal(directory: Path, pattern: str) -> str:
    """Return an SQL literal for the glob `pattern` in `directory`, whose own wildcards are escaped."""
    return to_sql_literal(Path(glob.escape(str(directory))) / pattern)


def build_parquet_source(directory: Path, name: str, options: str = "") -> str:
    """Return the SQL expression that reads `directory/name.parquet`; `name` may be a glob."""
    # Hive partitioning would turn a directory name such as scene=night into a column.
    pattern = build_glob_literal(directory, f"{name}.parquet")
    return f"read_parquet({pattern}, hive_partitioning = false{options})"


def load_rows(database: Connection, table: str, columns: Mapping[str, str], rows: Iterable[object]) -> None:
    """Create `table` from structs or dicts. `columns` maps each column name to its SQL type.

    Rows are passed as a JSON parameter, which is much faster than one insert per row. Batching bounds both
    memory use and the time for which a call holds the GIL.
    """
    json_schema = to_sql_literal(msgspec.json.encode([columns]).decode())
    batches = batched(rows, _ROWS_PER_INSERT)
    query = f"SELECT unnest(row) FROM unnest(from_json(?, {json_schema})) AS _(row)"
    for batch_index, batch in enumerate(chain([next(batches, ())], batches)):
        statement = f"INSERT INTO {table}" if batch_index else f"CREATE OR REPLACE TABLE {table} AS"
        database.execute(f"{statement} {query}", [msgspec.json.encode(batch).decode()])


def fetch_rows(database: Connection, query: str, *values: object) -> Iterator[tuple[Any, ...]]:
    """Stream the rows of `query` on a separate cursor, so that `database` can run other statements."""
    with database.cursor() as cursor:
        cursor.execute(query, values)
        while rows := cursor.fetchmany(_ROWS_PER_FETCH):
            yield from rows


def count_rows_by(database: Connection, column: str, source: str) -> Counter[str]:
    """Return the row count of the SQL `source` for each value of `column`."""
    query = f"SELECT {column}, count(*) FROM {source} GROUP BY 1 ORDER BY 1"
    return Counter(dict(database.execute(query).fetchall()))


def run_with_progress(
    database: Connection, statements: Mapping[str, float], stage: str, progress: Progress
) -> list[Future[Connection]]:
    """Run `statements` concurrently, and return their completed or failed futures.

    `statements` maps each SQL statement to its weight in the reported progress.
    """
    cursors = [database.cursor() for _ in statements]
    for cursor in cursors:
        cursor.execute("SET enable_progress_bar_print = false; SET enable_progress_bar = true")
    with ThreadPoolExecutor(len(cursors)) as pool:
        futures = [pool.submit(cursor.execute, sql) for cursor, sql in zip(cursors, statements, strict=True)]
        try:
            while wait(futures, timeout=0.1).not_done:
                completed_weight = sum(
                    weight * (1 if future.done() else max(cursor.query_progress(), 0) / 100)
                    for cursor, future, weight in zip(cursors, futures, statements.values(), strict=True)
                )
                progress(stage, completed_weight / sum(statements.values()))
        finally:
            while wait(futures, timeout=0.02).not_done:
                for cursor in cursors:
                    cursor.interrupt()
    return futures


def get_table_format(path: Path) -> str:
    """Return "csv" or "parquet" from the suffix of `path`, or raise `UserError`."""
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise UserError(f"Cannot tell the format of {path.name}. End the name in .csv or .parquet.")
    return path.suffix.lower()[1:]


def write_table(
    database: Connection,
    query: str,
    output_path: Path,
    progress: Progress,
    table_format: str | None = None,
    *,
    text_columns: Collection[str] = (),
) -> int:
    """Write the result of `query` as CSV or Parquet, and return its row count.

    `table_format` defaults to the suffix of `output_path`. `text_columns` names any further columns that
    hold users' text.
    """
    table_format = table_format or get_table_format(output_path)
    if table_format == "csv":
        # Prevent CSV injection: a leading apostrophe stops a spreadsheet from evaluating the cell.
        escaped_columns = ", ".join(
            f"""CASE ascii("{name}") {_FORMULA_ESCAPE_CASES} ELSE '' END || "{name}" AS "{name}" """
            for name in database.sql(query).columns
            if name in _FREE_TEXT_COLUMNS or name in text_columns
        )
        query = f"SELECT * REPLACE ({escaped_columns}) FROM ({query})"
    statement = f"COPY ({query}) TO {to_sql_literal(output_path)} (FORMAT {table_format})"
    (future,) = run_with_progress(database, {statement: 1}, "Writing", progress)
    return int(future.result().fetchall()[0][0])


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def build_path_literal(path: Path) -> str:
    """Return an SQL literal that matches only `path`, with glob characters escaped."""
    return build_glob_literal(path.parent, glob.escape(path.name))


def build_file_source(path: Path) -> str:
    """Return the SQL expression that reads the Parquet file at `path`."""
    return f"read_parquet({build_path_literal(path)}, hive_partitioning = false)"


def make_parquet_error(path: Path) -> UserError:
    return UserError(f"{path} is missing or is not a valid Parquet file. Copy or make it again.")


def check_parquet(database: Connection, path: Path, max_bytes: int = MAX_TABLE_BYTES) -> None:
    """Raise `UserError` if the file exceeds `MAX_ROWS`, or `max_bytes` when decompressed.

    A file of a few kilobytes can exceed both.
    """
    try:
        ((value_count, size_bytes),) = database.execute(
            f"""SELECT coalesce(max(count), 0), coalesce(sum(size), 0) FROM (
                SELECT sum(num_values) AS count, sum(total_uncompressed_size) AS size
                FROM parquet_metadata({build_path_literal(path)}) GROUP BY column_id)"""
        ).fetchall()
        if value_count > MAX_ROWS:
            raise UserError(f"{path} is over the limit of {MAX_ROWS:,} rows or values in a column. Split it.")
        if size_bytes > max_bytes or _count_text_bytes(database, path) > max_bytes:
            raise UserError(
                f"{path} is over the limit of {format_size_limit(max_bytes)} once unpacked. Split it."
            )
    except PARQUET_ERRORS as error:
        raise make_parquet_error(path) from error


def _count_text_bytes(database: Connection, path: Path) -> int:
    """Return the total size of all strings. Parquet metadata counts a repeated string only once."""
    table = database.sql(f"FROM {build_file_source(path)}")
    sum_expressions = [
        f"sum(strlen(#{column_number}))"
        for column_number, column_type in enumerate(table.types, 1)
        if str(column_type) == "VARCHAR"
    ]
    if not sum_expressions:
        return 0
    (sizes,) = database.execute(
        f"SELECT {', '.join(sum_expressions)} FROM {build_file_source(path)}"
    ).fetchall()
    return sum(size or 0 for size in sizes)
