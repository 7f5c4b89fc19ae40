"""Write files in the layout of the TAD benchmark, for a project's first scene."""

import json

import duckdb


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def write_benchmark(project, tmp_path):
    """Write two question types, as JSONL and as Parquet, to `tmp_path / "TAD"`, and return that path."""
    scene_data = next(project.dataset.drives(project.dataset.scenes))
    frames = [frame.id for frame in scene_data.frames]
    directory = tmp_path / "TAD"
    segments = [
        {"segment_key": frames[1], "frames": frames[:3]},
        {"segment_key": "absent", "frames": ["absent"]},
    ]
    write_jsonl(
        directory / "keysegments/train.jsonl",
        [{"scene_token": scene_data.scene.id, "keyframes_token_formatted": segments}],
    )
    tokens = {"scene_token": scene_data.scene.id, "sample_token": frames[1]}
    rows = [
        tokens | {"idx": 0, "question": "What does the ego vehicle do?", "answer": "Turn left"},
        tokens | {"idx": 1, "question": "What does the bus do?", "answer": "Stopped"},
        tokens | {"idx": 2, "question": "And the van?", "answer": "Stopped", "sample_token": "absent"},
    ]
    write_jsonl(directory / "exact_answer_action.jsonl", rows)
    write_jsonl(
        tmp_path / "mc.jsonl",
        [row | {"answer": "B", "options": ["A. Stopped", "B. Turn left"]} for row in rows[:2]],
    )
    (directory / "mc_action/data").mkdir(parents=True)
    duckdb.sql(
        f"COPY (FROM '{tmp_path}/mc.jsonl') TO '{directory}/mc_action/data/train-00000-of-00001.parquet'"
    )
    return directory
