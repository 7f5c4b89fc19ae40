"""Compare the CPU time and the masks of `segment` with the plain transformers calls, on the default models.

    PYTHONPATH=tests python tests/benchmarks/segment_speed.py DATA --scene NAME [--step N] [--project DIR]

Both sides run on one thread, and decode the same boxes. With --project, the plain masks replace those in
that project's cache, so that `query --pixels` there gives their click scores.
"""

import argparse
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import torch
from support.tiny_segmenter import PlainSegmenter

from dopplerlens.core import open_project
from dopplerlens.core.datasets.sensor_files import has_image, read_image
from dopplerlens.core.masks.cache import ImageMasks, SegmenterModels
from dopplerlens.training.camera.detector import Detector
from dopplerlens.training.camera.mask_predictor import MaskLogits, MaskPredictor
from dopplerlens.training.camera.segmenter import build_instances


def compute_iou(logits, mask):
    (left, top), values = logits
    intersection = (mask[top : top + values.shape[0], left : left + values.shape[1]] & (values > 0)).sum()
    return intersection / max((values > 0).sum() + mask.sum() - intersection, 1)


@torch.inference_mode()
def compare_segmenters(project, scene, step):
    models, cpu = SegmenterModels(), torch.device("cpu")
    detector, predictor = Detector(models.detector, cpu), MaskPredictor(models.segmenter, cpu)
    plain = PlainSegmenter(models, cpu)
    frames = next(project.dataset.drives(project.scenes(scene), boxes=False)).frames
    records = [frame.camera_records[project.dataset.cameras[0]] for frame in frames]
    durations_s, ious = [], []
    for record in list(filter(has_image, records))[::step]:
        image = read_image(record)
        start_s = time.process_time()
        (detections,) = detector.detect_objects([image])
        boxes_px = np.array([detection.box_px for detection in detections]).reshape(-1, 4)
        (logits,) = predictor.predict_masks([image], [boxes_px])
        build_instances(image, detections, logits)
        middle_s = time.process_time()
        plain.detect_boxes(image)
        masks = plain.predict_masks(image, boxes_px) if detections else []
        durations_s.append((middle_s - start_s, time.process_time() - middle_s))
        ious += map(compute_iou, logits, masks, strict=True)
        plain_logits = [MaskLogits((0, 0), mask - 0.5) for mask in masks]
        project.masks.save_masks(record, ImageMasks(models, build_instances(image, detections, plain_logits)))
    own_s, plain_s = np.mean(durations_s, axis=0)
    print(
        f"{len(durations_s)} frames: {own_s:.1f} CPU s each, plain {plain_s:.1f}; ratio {plain_s / own_s:.1f}"
    )
    print(f"{len(ious)} masks: median IoU with the plain ones {np.median(ious):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--scene", required=True)
    parser.add_argument("--step", type=int, default=1)
    parser.add_argument("--project", type=Path)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as temporary_directory:
        project_directory = arguments.project or temporary_directory
        compare_segmenters(open_project(arguments.data, project_directory), arguments.scene, arguments.step)
