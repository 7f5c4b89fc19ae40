import json
import os
import shutil
import subprocess
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from support.data import render_clip_images

from dopplerlens.core.exports.export import TRAINER_FORMATS
from dopplerlens.core.project import open_project
from dopplerlens.core.questions import clip
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.verdicts.pixel_verdicts import judge


def read_records(output_directory, split="*"):
    return [
        json.loads(line)
        for file in output_directory.glob(f"{split}.jsonl")
        for line in file.read_text().splitlines()
    ]


def get_image_paths(record):
    return record.get("images") or record["image"]


def read_rgb(path):
    return cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB)


def get_last_frame(project):
    scene_data = next(project.dataset.drives(project.dataset.scenes))
    return scene_data, scene_data.frames[-1], scene_data.frames[-1].camera_records[project.dataset.cameras[0]]


@pytest.mark.parametrize("kind", TRAINER_FORMATS)
def test_splits_share_no_scene_and_no_image_after_a_move(project, export, tmp_path, kind):
    output_directory, manifest = export(kind, 12)
    output_directory = output_directory.rename(tmp_path / "server")
    used = {}
    for split in ("train", "val"):
        split_records = read_records(output_directory, split)
        assert len(split_records) == manifest["rows_by_split"][split]
        assert {record["scene"] for record in split_records} == {
            scene.name for scene in project.scenes([split])
        }
        used[split] = {name for record in split_records for name in get_image_paths(record)}
    assert not used["train"] & used["val"]
    assert used["train"] | used["val"] == {
        path.relative_to(output_directory).as_posix() for path in output_directory.rglob("*.png")
    }


def test_records_match_the_trainer_schemas(export):
    factory, swift, trl, qwen = (read_records(export(kind, 2)[0], "train")[0] for kind in TRAINER_FORMATS)
    *slots, text = trl["prompt"][0]["content"]
    answer = trl["completion"][0]["content"][0]["text"]
    tagged = "<image><image>" + text["text"]
    assert slots == [{"type": "image"}] * 2
    assert "messages" not in trl
    assert factory == swift
    assert factory["messages"] == [
        {"role": "user", "content": tagged},
        {"role": "assistant", "content": answer},
    ]
    assert qwen["conversations"] == [{"from": "human", "value": tagged}, {"from": "gpt", "value": answer}]
    assert qwen["image"] == trl["images"] == factory["images"]


def test_exported_images_match_the_inference_images(project, export, labels):
    output_directory, manifest = export("trl")
    ((width, height),) = manifest["images"]["sizes"]
    assert width % 32 == height % 32 == 0
    scene_data, frame, camera_record = get_last_frame(project)
    written = read_records(output_directory)
    for label in labels:
        (names,) = {tuple(record["images"]) for record in written if record["id"] == label.id}
        question = clip.question_at(scene_data, frame.id, camera_record, label.u, label.v, "ground")
        saved = [read_rgb(output_directory / name) for name in names]
        assert np.array_equal(saved, render_clip_images(question, (width, height)))
        rows, columns = np.nonzero((saved[-1] == (255, 0, 0)).all(axis=2))
        u = label.u * width / camera_record.camera.width
        v = label.v * height / camera_record.camera.height
        tip = columns.argmax() if u >= clip.ARROW_PX else columns.argmin()
        assert (columns[tip], rows[tip]) == pytest.approx((u, v), abs=1.5)


def test_images_are_shared_and_decoded_once(export, monkeypatch):
    decoded = []
    read_image = clip.read_image
    monkeypatch.setattr(
        clip,
        "read_image",
        lambda camera_record: decoded.append(camera_record.path) or read_image(camera_record),
    )
    output_directory, manifest = export("trl")
    tasks = Counter(record["task"] for record in read_records(output_directory))
    assert manifest["images"]["count"] == tasks["radial"] + tasks["ego_speed"]  # one history image per frame
    assert len(decoded) <= len(set(decoded)) + 16  # the size estimate reads a few more


def test_frame_without_labels_exports_an_ego_question_without_an_arrow(project, export, labels):
    project.verdicts.record(judge(label, "reject") for label in labels)
    output_directory, _ = export("trl")
    _, frame, camera_record = get_last_frame(project)
    (record,) = (record for record in read_records(output_directory) if frame.id in record["id"])
    saved = read_rgb(output_directory / record["images"][-1])
    assert np.array_equal(saved, clip.read_resized_image(camera_record, saved.shape[1::-1]))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("llamafactory", ["image_max_pixels: {pixels}", "train_on_prompt: false", '"dopplerlens_val"']),
        ("ms-swift", ["MAX_PIXELS={pixels}", "--val_dataset val.jsonl", "--split_dataset_ratio 0"]),
        ("trl", ["max_length: null", "completion_only_loss: true"]),
        ("qwen-vl-finetune", ["--max_pixels {pixels}", "--model_max_length"]),
    ],
)
def test_configurations_preserve_the_image_resolution(export, kind, expected):
    output_directory, manifest = export(kind, 2)
    ((width, height),) = manifest["images"]["sizes"]
    text = "".join(path.read_text() for path in output_directory.glob("train.*") if path.suffix != ".jsonl")
    assert [snippet for snippet in expected if snippet.format(pixels=width * height) not in text] == []
    for script in output_directory.glob("*.py"):
        compile(script.read_text(), script.name, "exec")


def test_qwen_vl_finetune_disables_the_search_for_unused_parameters(export):
    output_directory, _ = export("qwen-vl-finetune", 2)
    assert "--ddp_find_unused_parameters false" in (output_directory / "train.sh").read_text().lower()


@pytest.mark.skipif(not shutil.which("sh"), reason="needs a POSIX shell")
@pytest.mark.parametrize("kind", TRAINER_FORMATS)
def test_launcher_runs_in_its_directory_and_forwards_arguments(export, tmp_path, kind):
    output_directory, _ = export(kind, 2, name="with space")
    for command in ("llamafactory-cli", "swift", "accelerate", "torchrun"):
        (tmp_path / command).write_text('#!/bin/sh\npwd -P\necho "$@"\n')
        (tmp_path / command).chmod(0o755)
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "QWEN_VL_FINETUNE": str(tmp_path)}
    printed = subprocess.check_output(
        ["sh", output_directory / "train.sh", "--extra"], env=environment, text=True
    )
    directory, arguments = printed.splitlines()
    assert Path(directory) == output_directory.resolve()
    assert arguments.endswith(" --extra")


def test_export_requires_a_new_or_empty_directory(export, tmp_path):
    (tmp_path / "exports" / "trl").mkdir(parents=True)
    output_directory, _ = export("trl", 2)
    before = sorted(output_directory.rglob("*"))
    for name in ("trl", "trl/train.sh"):
        with pytest.raises(UserError, match="new or empty"):
            export("trl", 2, name=name)
    assert sorted(output_directory.rglob("*")) == before


def test_an_export_larger_than_the_free_space_is_refused(export, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: SimpleNamespace(free=10_000))
    with pytest.raises(UserError, match="10 kB free"):
        export("trl")
    assert not list((tmp_path / "exports").iterdir())


def test_trainer_formats_are_capped_by_default(export, monkeypatch):
    monkeypatch.setattr("dopplerlens.core.exports.export.DEFAULT_MAX_LABELS", 3)
    assert export("trl")[1]["cap"]["max_labels"] == 3
    assert "over_cap" not in export("jsonl")[1]["left_out"]


def test_damaged_image_excludes_only_the_clips_that_use_it(export, dataset_copy, labels):
    damaged = open_project(dataset_copy)
    scene_data, frame, camera_record = get_last_frame(damaged)
    earlier = Path(clip.build_clip(scene_data, camera_record)[0].path)
    earlier.write_bytes(b"not an image")
    output_directory, manifest = export("trl", source=damaged)
    assert manifest["left_out"]["damaged_image"] > len(labels)
    assert earlier.name in manifest["warnings"][0]
    assert not [record for record in read_records(output_directory) if frame.id in record["id"]]
    used = {name for record in read_records(output_directory) for name in record["images"]}
    assert used == {path.relative_to(output_directory).as_posix() for path in output_directory.rglob("*.png")}


def test_a_dataset_without_images_is_refused(export, dataset_copy):
    for image in dataset_copy.rglob("*.jpg"):
        image.unlink()
    with pytest.raises(UserError, match="no questions"):
        export("trl", source=open_project(dataset_copy))
