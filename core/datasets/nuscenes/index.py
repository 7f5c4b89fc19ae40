"""Validate JSON tables in the nuScenes schema, and convert them to a cached Parquet index."""

from pathlib import Path

import duckdb
import msgspec
from msgspec import Struct

from dopplerlens.core.utils.database import (
    Connection,
    build_glob_literal,
    build_parquet_source,
    connect,
    run_with_progress,
    to_sql_literal,
)
from dopplerlens.core.utils.errors import DatasetError
from dopplerlens.core.utils.files import compute_digest, get_or_build_cache_entry
from dopplerlens.core.utils.input_limits import MAX_INDEXED_BYTES, MAX_LIST_BYTES, format_size_limit
from dopplerlens.core.utils.progress import Progress

_POSE = {"translation": "DOUBLE[3]", "rotation": "DOUBLE[4]"}
_TEXT = "VARCHAR"
# Optional keys that converters add to the schema. As text, so that any JSON value is read.
_DISTORTION_COLUMNS = ("camera_distortion", "distortion", "distortion_coefficients", "distortion_coeffs")
_MODEL_COLUMNS = ("distortion_model", "camera_distortion_model")
_LENS_COLUMNS = (*_DISTORTION_COLUMNS, *_MODEL_COLUMNS)
_COLUMNS = {
    "sample": {"token": _TEXT, "scene_token": _TEXT, "timestamp": "BIGINT"},
    "sensor": {"token": _TEXT, "channel": _TEXT, "modality": _TEXT},
    "calibrated_sensor": {
        "token": _TEXT,
        "sensor_token": _TEXT,
        "camera_intrinsic": "DOUBLE[][]",
        **_POSE,
        **dict.fromkeys(_LENS_COLUMNS, _TEXT),
    },
    "ego_pose": {"token": _TEXT, **_POSE},
    "sample_data": {
        **dict.fromkeys(("sample_token", "ego_pose_token", "calibrated_sensor_token", "filename"), _TEXT),
        **{"timestamp": "BIGINT", "is_key_frame": "BOOLEAN", "width": "INTEGER", "height": "INTEGER"},
    },
    "log": {"vehicle": _TEXT},
    "category": {"token": _TEXT, "name": _TEXT},
    "attribute": {"token": _TEXT, "name": _TEXT},
    "instance": {"token": _TEXT, "category_token": _TEXT},
    "sample_annotation": {
        **{"sample_token": _TEXT, "instance_token": _TEXT, "attribute_tokens": "VARCHAR[]"},
        **{"visibility_token": _TEXT, "size": "DOUBLE[3]", **_POSE},
    },
}
_OPTIONAL_TABLES = frozenset({"log", "category", "attribute", "instance", "sample_annotation"})
POSE_COLUMNS_SQL = """translation[1] AS x, translation[2] AS y, translation[3] AS z,
    rotation[1] AS qw, rotation[2] AS qx, rotation[3] AS qy, rotation[4] AS qz"""

_SMALL_TABLE_QUERIES = {
    # Numbered in the table's own scene order, so that a scene's rows fall in few Parquet row groups.
    "frames": """
        SELECT (row_number() OVER (ORDER BY first_row, timestamp) - 1)::INTEGER AS frame,
            token, scene_token, timestamp
        FROM (SELECT *, min(rowid) OVER (PARTITION BY scene_token) AS first_row FROM sample)""",
    "calibrations": f"""
        SELECT calibrated_sensor.rowid::INTEGER AS calibration, calibrated_sensor.token,
            channel, lower(modality) AS modality, camera_intrinsic, {POSE_COLUMNS_SQL},
            coalesce({", ".join(_DISTORTION_COLUMNS)}, '[]') AS distortion,
            coalesce({", ".join(_MODEL_COLUMNS)}, '') AS distortion_model
        FROM calibrated_sensor JOIN sensor ON sensor.token = sensor_token""",
    "logs": "SELECT * FROM log",
}
ANNOTATIONS_QUERY = f"""
    SELECT frame, instance_token AS track, coalesce(category.name, 'unknown') AS category,
        coalesce(attribute.name, '') AS attribute, {POSE_COLUMNS_SQL},
        size[2] AS length, size[1] AS width, size[3] AS height, {{mostly_hidden}} AS mostly_hidden
    FROM sample_annotation JOIN frames ON frames.token = sample_token
        LEFT JOIN instance ON instance.token = instance_token
        LEFT JOIN category ON category.token = category_token
        LEFT JOIN attribute ON attribute.token = attribute_tokens[1]"""
# These stream from JSON to Parquet. Poses are joined when a scene loads, which bounds memory use here.
_LARGE_TABLE_QUERIES = {
    "sample_data": """
        SELECT frame, calibration, hash(ego_pose_token) AS pose, sample_data.timestamp,
            is_key_frame, width, height, filename
        FROM sample_data JOIN frames ON frames.token = sample_token
            JOIN calibrations ON calibrations.token = calibrated_sensor_token
        WHERE is_key_frame OR modality != 'lidar'""",
    "ego_pose": f"SELECT hash(token) AS pose, {POSE_COLUMNS_SQL} FROM ego_pose",
    "sample_annotation": ANNOTATIONS_QUERY.format(mostly_hidden="visibility_token = '1'"),
}

_FORMAT = 2
_COLUMN_CHECKS = {
    "channel": "NOT contains(channel, chr(0))",
    "timestamp": "timestamp BETWEEN 0 AND 9007199254740992",
    "translation": "abs(translation[1]) + abs(translation[2]) + abs(translation[3]) < 1e8",
    "size": "abs(size[1]) + abs(size[2]) + abs(size[3]) < 1e4",
    "rotation": "abs(rotation[1]) + abs(rotation[2]) + abs(rotation[3]) + abs(rotation[4]) BETWEEN 0.5 AND 4",
}
_COLUMN_HINTS = {"timestamp": "; give every table one unit, such as microseconds"}
# The row range of each frame's poses, so that loading a scene need not scan them all.
_POSE_ROWS_QUERY = """
    SELECT frame, min(poses.file_row_number) AS first_row, max(poses.file_row_number) AS last_row
    FROM {sample_data} JOIN {ego_pose} AS poses USING (pose)
    GROUP BY frame ORDER BY frame"""
# The directories of each sensor's files, with one file of each.
_DIRECTORIES_QUERY = """
    SELECT channel, parse_dirpath(path, 'forward_slash') AS directory, any_value(path) AS path
    FROM (SELECT calibration, filename AS path FROM {sample_data})
        JOIN {calibrations} USING (calibration) GROUP BY 1, 2"""
_SAMPLE_INTERVAL_QUERY = """
    SELECT median(timestamp), median(step) FILTER (step > 0) FROM (
        SELECT timestamp,
            timestamp - lag(timestamp) OVER (PARTITION BY scene_token ORDER BY timestamp) AS step
        FROM {sample})"""
_MAX_SAMPLE_INTERVAL_US = 5e6
_EPOCH_RANGE_S = (1e9, 4e9)  # the years 2001 to 2096


class Schema(Struct, frozen=True):
    columns: dict[str, dict[str, str]]  # of each JSON table, with their SQL types
    optional_tables: frozenset[str]  # tables that may be absent
    small_queries: dict[str, str]  # the query for each Parquet file
    large_queries: dict[str, str]  # the same, for files named after the big table that they come from


NUSCENES = Schema(_COLUMNS, _OPTIONAL_TABLES, _SMALL_TABLE_QUERIES, _LARGE_TABLE_QUERIES)


def create_table_error(path: Path, cause: str) -> DatasetError:
    return DatasetError(f"{path} {cause}. Extract the metadata archive again.")


def check_table_file(path: Path, max_bytes: int = MAX_INDEXED_BYTES) -> None:
    """Raise `DatasetError` for a missing, oversized or truncated table, without parsing it."""
    try:
        with path.open("rb") as file:
            file.seek(max((size := path.stat().st_size) - 256, 0))
            tail = file.read().rstrip()
    except FileNotFoundError:
        raise create_table_error(path, "is missing") from None
    except OSError as error:
        raise DatasetError(f"Cannot read {path}: {error.strerror}.") from error
    if size > max_bytes:
        raise create_table_error(path, f"is over the limit of {format_size_limit(max_bytes)}")
    if not tail.endswith(b"]"):
        raise create_table_error(path, "is truncated")


def read_table[Row](table_directory: Path, name: str, row_type: type[Row]) -> list[Row]:
    path = table_directory / f"{name}.json"
    check_table_file(path, MAX_LIST_BYTES)
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[row_type])  # type: ignore[valid-type]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise create_table_error(path, f"is damaged ({error})") from error


def list_index_tables(schema: Schema) -> tuple[str, ...]:
    return (*schema.small_queries, *schema.large_queries, "pose_rows", "directories")


def ensure_index(table_directory: Path, schema: Schema, cache_directory: Path, progress: Progress) -> Path:
    """Return the directory of an index of the current tables, building it if necessary."""
    paths = {name: table_directory / f"{name}.json" for name in schema.columns}
    paths = {
        name: path for name, path in paths.items() if name not in schema.optional_tables or path.exists()
    }
    for path in paths.values():
        check_table_file(path)
    state = [(name, path.stat().st_size, path.stat().st_mtime_ns) for name, path in paths.items()]
    return get_or_build_cache_entry(
        cache_directory / "index",
        compute_digest((_FORMAT, state)),
        lambda output_directory: _build_index(paths, schema, output_directory, progress),
    )


def _build_index(paths: dict[str, Path], schema: Schema, output_directory: Path, progress: Progress) -> None:
    progress("Indexing", 0)
    # One thread per statement: a JSON array cannot be split, and more threads only buffer more rows.
    with connect(threads=1) as database:
        database.execute("SET disabled_optimizers = 'join_order,build_side_probe_side'")
        microseconds_per_unit = _infer_time_unit(database, paths["sample"])
        for name in schema.columns:
            _attach_table(database, schema, name, paths.get(name), microseconds_per_unit)
        for name, query in schema.small_queries.items():
            database.execute(
                f"CREATE TABLE {name} AS {query}; "
                f"{_build_copy_statement(f'FROM {name}', output_directory, name)}"
            )
        sizes = {name: paths[name].stat().st_size if name in paths else 1 for name in schema.large_queries}
        copy_statements = {
            _build_copy_statement(query, output_directory, name): sizes[name]
            for name, query in schema.large_queries.items()
        }
        futures = run_with_progress(database, copy_statements, "Indexing", progress)
        for name, future in zip(schema.large_queries, futures, strict=True):
            if (error := future.exception()) is not None:
                raise (
                    error
                    if isinstance(error, duckdb.IOException)
                    else _create_corrupt_table_error(paths[name], error)
                )
    with connect() as database:
        sources = {
            name: build_parquet_source(output_directory, name)
            for name in (*schema.large_queries, "calibrations")
        }
        for name, query in {"pose_rows": _POSE_ROWS_QUERY, "directories": _DIRECTORIES_QUERY}.items():
            database.execute(_build_copy_statement(query.format_map(sources), output_directory, name))


def _infer_time_unit(database: Connection, sample_path: Path) -> float:
    """Return the microseconds per unit of the timestamps. Converters also write s, ms and ns."""
    source = _build_json_source(sample_path, {"scene_token": _TEXT, "timestamp": "DOUBLE"})
    try:
        ((timestamp, interval),) = database.execute(_SAMPLE_INTERVAL_QUERY.format(sample=source)).fetchall()
    except duckdb.Error as error:
        raise _create_corrupt_table_error(sample_path, error) from error
    for scale in (1.0, 1e-3):  # no recorder's uptime reaches a wall-clock time in µs or ns
        if _EPOCH_RANGE_S[0] <= (timestamp or 0) * scale * 1e-6 <= _EPOCH_RANGE_S[1]:
            return scale
    scales = (
        scale for scale in (1e6, 1e3, 1.0, 1e-3) if interval and interval * scale < _MAX_SAMPLE_INTERVAL_US
    )
    return next(scales, 1.0)


def _build_json_source(path: Path, columns: dict[str, str]) -> str:
    options = f"format = 'array', columns = {columns}, hive_partitioning = false"
    return f"read_json({build_glob_literal(path.parent, path.name)}, {options})"


def _attach_table(
    database: Connection, schema: Schema, name: str, path: Path | None, microseconds_per_unit: float
) -> None:
    columns = schema.columns[name]
    if path is None:
        database.execute(f"CREATE TABLE {name} ({', '.join(map(' '.join, columns.items()))})")
        return
    checked_columns = ", ".join(
        key
        if key in _LENS_COLUMNS
        else f"if({key} IS NOT NULL AND {_COLUMN_CHECKS.get(key, 'true')}, "
        f"{key}, error('a row has no valid {key}{_COLUMN_HINTS.get(key, '')}')) AS {key}"
        for key in columns
    )
    source = _build_json_source(path, columns)
    if "timestamp" in columns and microseconds_per_unit != 1:
        source = (
            f"(SELECT * REPLACE (round(timestamp * {microseconds_per_unit})::BIGINT AS timestamp) "
            f"FROM {_build_json_source(path, columns | {'timestamp': 'DOUBLE'})})"
        )
    relation_type = "VIEW" if name in schema.large_queries else "TABLE"
    try:
        database.execute(f"CREATE {relation_type} {name} AS SELECT {checked_columns} FROM {source}")
    except duckdb.Error as error:
        raise _create_corrupt_table_error(path, error) from error
    if name not in schema.large_queries and "token" in columns:
        for (token,) in database.execute(
            f"SELECT token FROM {name} GROUP BY 1 HAVING count(*) > 1"
        ).fetchall():
            raise create_table_error(path, f"holds the token {token} twice")


def _build_copy_statement(query: str, output_directory: Path, name: str) -> str:
    options = "COMPRESSION lz4, ROW_GROUP_SIZE 16384, DICTIONARY_SIZE_LIMIT 600"  # poses never repeat
    return f"COPY ({query}) TO {to_sql_literal(output_directory / f'{name}.parquet')} ({options})"


def _create_corrupt_table_error(path: Path, error: BaseException) -> Exception:
    detail = str(error).splitlines()[0].replace(f' in file "{path}"', "").split("Error: ", 1)[-1]
    return create_table_error(path, f"is damaged ({detail[:160].strip(' .')})")
