import duckdb
import pytest

from dopplerlens.core.utils.database import connect, create_database, enable_disk_spilling

SETTINGS_QUERY = "SELECT name, value FROM duckdb_settings() ORDER BY name"


def test_reused_database_has_default_settings_and_no_objects(tmp_path):
    with connect(threads=1) as database, enable_disk_spilling(database, tmp_path):
        database.execute("SET disabled_optimizers = 'join_order'")
        database.execute("CREATE TABLE a (n INT); CREATE TEMP TABLE b (n INT); CREATE TYPE c AS ENUM ('x')")
        cursor = database.cursor()
    with pytest.raises(duckdb.ConnectionException):
        cursor.execute("FROM a")
    with connect() as database:
        assert database.sql(SETTINGS_QUERY).fetchall() == create_database().sql(SETTINGS_QUERY).fetchall()
        assert database.sql("SHOW ALL TABLES").fetchall() == []
        database.execute("CREATE TYPE c AS ENUM ('y'); CREATE TABLE a AS SELECT 'y'::c")
        assert database.cursor().sql("FROM a").fetchall() == [("y",)]


def test_concurrent_connections_use_separate_databases():
    with connect() as first, connect() as second:
        first.execute("CREATE TABLE a (n INT)")
        assert second.sql("SHOW ALL TABLES").fetchall() == []


def test_spilled_files_are_deleted_on_exit(tmp_path):
    with connect() as database, enable_disk_spilling(database, tmp_path):
        database.execute(
            "SET memory_limit = '20 MB'; CREATE TABLE a AS SELECT hash(range) FROM range(4000000)"
        )
        assert list(tmp_path.iterdir())
    assert not list(tmp_path.iterdir())
