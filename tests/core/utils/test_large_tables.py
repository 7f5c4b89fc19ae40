from dopplerlens.core.utils import database as database_module
from dopplerlens.core.utils.progress import ignore_progress


def test_a_long_csv_keeps_its_order(tmp_path):
    query = "SELECT 'a' AS scene, range FROM range(300000) ORDER BY range DESC"
    with database_module.connect(threads=4) as database:
        database_module.write_table(database, query, tmp_path / "long.csv", ignore_progress)
    assert (tmp_path / "long.csv").read_text().split()[:0:-1] == [f"a,{index}" for index in range(300000)]


def test_table_over_the_memory_limit_spills_and_removes_its_spill_files(tmp_path, monkeypatch):
    monkeypatch.setattr(database_module, "_BASE_MEMORY_MB", 20)
    monkeypatch.setattr(database_module, "_MEMORY_PER_THREAD_MB", 0)
    with (
        database_module.connect(threads=1) as database,
        database_module.enable_disk_spilling(database, tmp_path / "cache"),
    ):
        database.execute("CREATE TABLE numbers AS FROM range(4000000)")
        assert any((tmp_path / "cache").iterdir())
    assert not any((tmp_path / "cache").iterdir())
