import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from msgspec import structs
from support.data import load_scene_data
from support.tiny_segmenter import SAM_SIDE_PX, save_tiny_segmenter
from support.training import run_jobs_in_process
from typer.testing import CliRunner

from dopplerlens.app.cli import app
from dopplerlens.core import open_project
from dopplerlens.core.jobs.records import LaunchConfig
from dopplerlens.core.jobs.reporter import Reporter
from dopplerlens.core.masks.cache import ImageMasks, SegmenterModels
from dopplerlens.core.utils.errors import ModelError, UserError
from dopplerlens.training.camera import mask_predictor
from dopplerlens.training.camera.cached_segmenter import (
    prepare_segmentation,
    read_segmentation_summary,
    run_segmentation,
)
from dopplerlens.training.camera.detector import Detection, Detector, remove_redundant_detections
from dopplerlens.training.camera.mask_predictor import MaskLogits, MaskPredictor
from dopplerlens.training.camera.segmenter import Segmenter, build_instances

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return save_tiny_segmenter(tmp_path_factory.mktemp("segmenter"))


def create_noise_image(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


@torch.inference_mode()
def test_detector_with_fused_norms_gives_the_boxes_of_plain_transformers(models):
    image = create_noise_image(90, 160)
    processor = hf.AutoImageProcessor.from_pretrained(models.detector)
    outputs = hf.AutoModelForObjectDetection.from_pretrained(models.detector)(
        **processor(images=image, return_tensors="pt")
    )
    (result,) = processor.post_process_object_detection(outputs, 0, [(90, 160)])
    expected_boxes_px = result["boxes"].numpy().clip(0, [160, 90] * 2)
    (detections,) = Detector(models.detector, CPU).detect_objects([image])
    assert detections
    for detection in detections:
        assert np.abs(expected_boxes_px - detection.box_px).max(axis=1).min() < 0.1


@torch.inference_mode()
def test_uncropped_mask_logits_equal_those_of_plain_transformers(models, monkeypatch):
    monkeypatch.setattr(mask_predictor, "_LARGE_BOXES_AREA_FRACTION", 1)
    image = create_noise_image(SAM_SIDE_PX, SAM_SIDE_PX)
    box_px = [2.0, 1.0, 254.0, 255.0]
    processor = hf.Sam2ImageProcessor(size={"height": SAM_SIDE_PX, "width": SAM_SIDE_PX})
    outputs = hf.Sam2Model.from_pretrained(models.segmenter)(
        processor(images=image, return_tensors="pt").pixel_values,
        input_boxes=torch.tensor([[box_px]]),
        multimask_output=False,
    )
    expected = torch.nn.functional.interpolate(outputs.pred_masks[0], SAM_SIDE_PX, mode="bilinear")[0, 0]
    ((logits,),) = MaskPredictor(models.segmenter, CPU).predict_masks([image], [np.array([box_px])])
    assert np.abs(logits.values - expected.numpy()).max() < 0.01 * expected.std()


@torch.inference_mode()
def test_cropped_logits_return_to_the_source_pixels_of_their_box(models):
    """The encoder is replaced by the image's brightness, so each mask must be the bright rectangle."""
    image = np.zeros((450, 800, 3), np.uint8)
    boxes_px = np.array([[40, 200, 80, 232], [700, 208, 740, 248], [300, 100, 600, 400]])
    for left, top, right, bottom in boxes_px:
        image[top:bottom, left:right] = 255
    predictor = MaskPredictor(models.segmenter, CPU)

    def encode_brightness(crops):
        brightness = torch.tensor(np.stack([crop.pixels[None, ..., 0] for crop in crops])) / 255 - 0.5
        return [torch.nn.functional.avg_pool2d(brightness, stride) for stride in (4, 8, 16)]

    predictor._encode_crops = encode_brightness
    predictor._network.mask_decoder.forward = lambda **inputs: [
        inputs["high_resolution_features"][0][:, None]
    ]
    logits, no_logits = predictor.predict_masks([image, image], [boxes_px * 1.0, np.zeros((0, 4))])
    assert no_logits == []
    for (origin_px, values), box_px in zip(logits, boxes_px, strict=True):
        uv = np.argwhere(values > 0)[:, ::-1] + origin_px
        assert [*uv.min(axis=0), *(uv.max(axis=0) + 1)] == pytest.approx(box_px, abs=3)


def build_box_instances(*detections):
    logits = [
        MaskLogits((left, top), np.ones((bottom - top, right - left)))
        for left, top, right, bottom in (detection.box_px for detection in detections)
    ]
    return build_instances(create_noise_image(100, 200), detections, logits)


def test_duplicates_and_occupants_are_removed():
    truck = Detection("truck", 0.9, (10, 10, 110, 90))
    pedestrian = Detection("pedestrian", 0.7, (20, 40, 35, 89))
    driver = Detection("pedestrian", 0.8, (60, 20, 75, 40))
    detections = [Detection("car", 0.5, (12, 10, 110, 88)), truck, driver, pedestrian]
    assert remove_redundant_detections(detections) == [truck, pedestrian]
    assert remove_redundant_detections([]) == []


def test_shared_pixels_go_to_the_nearer_object_and_a_covered_detection_is_dropped():
    near, far = build_box_instances(
        Detection("car", 0.9, (10, 20, 80, 80)),
        Detection("car", 0.99, (60, 20, 120, 60)),
        Detection("car", 0.5, (15, 25, 60, 40)),
    )
    assert (near.bounds_px, far.bounds_px) == ((10, 20, 80, 80), (80, 20, 120, 60))
    assert near.mask.all() and near.contains_pixels(np.array([[79.9, 30], [80, 30]])).tolist() == [
        True,
        False,
    ]


def test_rider_and_bicycle_form_one_cyclist():
    cyclist, pedestrian = build_box_instances(
        Detection("bicycle", 0.9, (20, 50, 60, 90)),
        Detection("pedestrian", 0.95, (30, 20, 50, 75)),
        Detection("pedestrian", 0.95, (70, 20, 90, 90)),
    )
    assert (cyclist.category, cyclist.bounds_px) == ("cyclist", (20, 20, 60, 90))
    assert pedestrian.category == "pedestrian"


@pytest.fixture
def segmented_images(monkeypatch):
    """Replace the networks by a stub, and return the list of the images that it was given."""
    images = []

    def initialize(self, models, device):
        self.models, self.batch_size = models, 2

    def segment_images(self, batch):
        images.extend(batch)
        instances = build_box_instances(Detection("car", 0.9, (10, 20, 80, 80)))
        return [ImageMasks(self.models, instances)] * len(batch)

    monkeypatch.setattr(Segmenter, "__init__", initialize)
    monkeypatch.setattr(Segmenter, "segment_images", segment_images)
    return images


def list_frame_records(project):
    return [frame.camera_records["CAM_FRONT"] for frame in load_scene_data(project).frames]


def test_segment_command_fills_the_cache_and_counts_bad_images(dataset_copy, models, tmp_path):
    project = open_project(dataset_copy, tmp_path / "project")
    missing, corrupt, *records = list_frame_records(project)
    Path(missing.path).unlink()
    Path(corrupt.path).write_bytes(b"not an image")
    arguments = ["segment", dataset_copy, "--project", project.folder, "--json"]
    arguments += ["--scene", project.dataset.scenes[0].name]
    arguments += ["--detector", models.detector, "--segmenter", models.segmenter]
    with run_jobs_in_process():
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    summary = json.loads(result.stdout)
    assert (summary["images"], summary["missing_images"], summary["unreadable_images"]) == (
        len(records),
        1,
        1,
    )
    assert corrupt.path in summary["problems"][0]
    assert summary["objects"] == sum(len(project.masks.read_masks(record).instances) for record in records)
    assert project.masks.read_models() == models


def test_shards_cover_each_image_once_and_a_rerun_repeats_none(project, segmented_images, monkeypatch):
    records = list_frame_records(project)
    run = prepare_segmentation(project, [project.dataset.scenes[0].name], launch=LaunchConfig("cpu", 3))
    (run / "state").mkdir()
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setenv("RANK", "1")
    run_segmentation(run, Reporter(run))
    assert len(segmented_images) == len(records[1::3])
    monkeypatch.setenv("RANK", "0")  # process 2 never runs
    for _ in range(2):
        run_segmentation(run, Reporter(run))
        assert len(segmented_images) == read_segmentation_summary(run).images == len(records)


def test_cache_follows_image_content_and_ignores_a_damaged_entry(project, tmp_path):
    record, other_record = list_frame_records(project)[:2]
    instances = build_box_instances(Detection("car", 0.9, (10, 20, 80, 80)))
    project.masks.save_masks(record, ImageMasks(SegmenterModels(), instances))
    moved_record = structs.replace(record, path=str(shutil.copy(record.path, tmp_path / "moved.jpg")))
    assert project.masks.read_masks(moved_record).instances[0].bounds_px == (10, 20, 80, 80)
    shutil.copy(other_record.path, moved_record.path)
    assert project.masks.read_masks(moved_record) is None
    (entry_path,) = project.masks.directory.glob("*/*")
    entry_path.write_bytes(entry_path.read_bytes()[:-3])
    assert project.masks.read_masks(record) is None


def test_unloadable_model_names_the_remedy(project, models, tmp_path):
    with pytest.raises(ModelError, match=r"Cannot load .*\n.*--detector.*Radar answers need no masks"):
        Segmenter(structs.replace(models, detector=str(tmp_path)), "cpu")
    with pytest.raises(ModelError, match="Choose a SAM 2 model"):
        Segmenter(structs.replace(models, segmenter=models.detector), "cpu")
    with pytest.raises(UserError, match="is not a directory"):
        prepare_segmentation(project, detector=str(tmp_path / "absent"))
