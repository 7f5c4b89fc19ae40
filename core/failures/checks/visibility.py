"""Visibility checks: image contrast around a pixel, and occlusion of an object by other boxes."""

from itertools import product
from typing import NamedTuple

import numpy as np

from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.failures.causes.annotations import Finding
from dopplerlens.core.failures.checks.query_points import DatasetCache
from dopplerlens.core.geometry.boxes import Boxes
from dopplerlens.core.geometry.poses import transform_points
from dopplerlens.core.geometry.velocity import MOVING_THRESHOLD_MPS, compute_norms
from dopplerlens.core.utils.arrays import Floats, Image
from dopplerlens.core.utils.errors import SensorFileError

# In clear daylight, real and simulated, 98% of the patches around labels have a contrast over 0.32.
MIN_CONTRAST = 0.25
MIN_CONTEXT_CONTRAST = 0.5  # with this much around it, a low-contrast patch is a plain surface
HAZY_CONTRAST = 0.36  # replaces `MIN_CONTRAST` in a bright patch
HAZY_GREY_LEVEL = 85  # a patch is bright if its low percentile reaches this, of 255
DARK_SPREAD = 25  # a dark or saturated patch spans fewer grey levels
DARK_LEVEL = 60  # a dark patch's high percentile is below this
GLARE_LEVEL = 245  # a saturated patch's high percentile reaches this
OCCLUSION_THRESHOLDS = {"camera": 0.5, "radar": 0.8}  # radar penetrates partial occlusion
_PATCH_RADIUS_M = 2.0  # at the object's depth
_MIN_PATCH_FRACTION = 0.03  # the minimum patch radius, as a fraction of the image width
_CONTEXT_SCALE = 4  # the width of a patch's surroundings, in patch widths
_CLEAR_CONTRAST = 0.4  # typical of clear air; replaces `MIN_CONTEXT_CONTRAST` in mild haze
_MAX_PIXEL_SAMPLES = 20_000
_BOX_SAMPLE_POINTS = np.array(list(product((-0.4, 0, 0.4), (-0.4, 0, 0.4), (-0.25, 0.25))))  # in box sizes


class IntensityRange(NamedTuple):
    """The 2nd and 98th percentile of a patch's grey levels."""

    low: float
    high: float

    @property
    def contrast(self) -> float:
        """The Michelson contrast. Haze and glare reduce it, but a change of exposure does not."""
        return (self.high - self.low) / max(self.high + self.low, 1)

    @property
    def is_low_contrast(self) -> bool:
        return self.contrast < (HAZY_CONTRAST if self.low >= HAZY_GREY_LEVEL else MIN_CONTRAST)

    @property
    def is_dark(self) -> bool:
        return self.high < DARK_LEVEL and self.high - self.low < DARK_SPREAD


def check_contrast(
    cache: DatasetCache, camera_record: CameraRecord, pixel: tuple[float, float] | None, depth_m: float | None
) -> Finding:
    """Check the contrast of the patch around `pixel`, or of the image centre if it is None."""
    try:
        grey_image = cache.get_grey_image(camera_record)
    except SensorFileError:
        return Finding(None, "The image is absent or damaged, so its contrast was not checked.")
    camera = camera_record.camera
    region_text = "around the object" if pixel else "in the middle of the image"
    centre = pixel or (camera.width / 2, camera.height / 2)
    half_size_px = _MIN_PATCH_FRACTION * camera.width
    if not pixel:
        half_size_px = camera.height / 4
    elif depth_m and camera.calibrated:
        half_size_px = max(half_size_px, _PATCH_RADIUS_M * camera.intrinsics[0, 0] / max(depth_m, 1))
    patch, context = (
        _measure_intensity_range(grey_image, centre, scale * half_size_px, half_size_px)
        for scale in (1, _CONTEXT_SCALE)
    )
    contrast_text = (
        f"contrast {region_text} is {patch.contrast:.2f}, from grey {patch.low:.0f} to "
        f"{patch.high:.0f} of 255"
    )
    if patch.is_dark:
        return Finding("camera_blind", f"It is dark: {contrast_text}.")
    if not patch.is_low_contrast:
        return Finding(None, f"The camera is not blind: {contrast_text}.")
    if patch.high >= GLARE_LEVEL and patch.low >= GLARE_LEVEL - DARK_SPREAD:
        return Finding("camera_blind", f"Glare saturates the image: {contrast_text}.")
    is_mild = patch.contrast >= MIN_CONTRAST
    if context.contrast >= (_CLEAR_CONTRAST if is_mild else MIN_CONTEXT_CONTRAST):
        return Finding(None, f"The surface is plain but the air is clear: {contrast_text}.")
    text = f"The image has {'mild' if is_mild else 'strong'} haze: {contrast_text}."
    return Finding("camera_blind", f"{text} Clear air mostly gives over {_CLEAR_CONTRAST}.", weak=is_mild)


def _measure_intensity_range(
    half_size_image: Image, centre: tuple[float, float], half_width_px: float, half_height_px: float
) -> IntensityRange:
    """Return the grey levels of a rectangle whose `centre` and half sizes are in full-size pixels."""
    axis_slices = []
    for coordinate, half_size_px, size in zip(
        centre[::-1], (half_height_px, half_width_px), half_size_image.shape, strict=True
    ):
        start = int(np.clip((coordinate - half_size_px) / 2, 0, size - 1))
        axis_slices.append(slice(start, max(int((coordinate + half_size_px) / 2), start) + 1))
    pixels = half_size_image[tuple(axis_slices)]
    step = int(np.sqrt(pixels.size / _MAX_PIXEL_SAMPLES)) + 1
    return IntensityRange(*np.percentile(pixels[::step, ::step], (2, 98)).tolist())


def compute_occluded_fraction(boxes: Boxes, box_index: int, sensor_position_m: Floats) -> tuple[float, int]:
    """Return the fraction of a box that is occluded from a sensor, and the main occluder's index."""
    points_m = transform_points(boxes.world_from_box[box_index], _BOX_SAMPLE_POINTS * boxes.size_m[box_index])
    entry_distances = boxes.compute_entry_distances(sensor_position_m, points_m - sensor_position_m)
    is_occluding = entry_distances < np.minimum(entry_distances[box_index], 1)
    return float(is_occluding.any(axis=0).mean()), int(is_occluding.sum(axis=1).argmax())


def check_occlusion(boxes: Boxes, box_index: int, sensor_position_m: Floats, sensor: str) -> Finding:
    """Check whether other boxes hide a box from `sensor`, which is "camera" or "radar"."""
    fraction, occluder_index = compute_occluded_fraction(boxes, box_index, sensor_position_m)
    # For a camera, the answer is unchanged if one stationary object occludes another.
    both_stationary = (
        sensor == "camera"
        and (compute_norms(boxes.velocity_mps[[box_index, occluder_index]]) < MOVING_THRESHOLD_MPS).all()
    )
    if fraction < OCCLUSION_THRESHOLDS[sensor] or both_stationary:
        return Finding(None, f"Other boxes hide {fraction:.0%} of the object from the {sensor}.")
    occluder_text = describe_box(boxes, occluder_index, sensor_position_m)
    return Finding("occlusion", f"{occluder_text} hides {fraction:.0%} of the object from the {sensor}.")


def describe_box(boxes: Boxes, box_index: int, sensor_position_m: Floats) -> str:
    return (
        f"A box ({boxes.categories[box_index]}) at "
        f"{np.linalg.norm(boxes.centres_m[box_index] - sensor_position_m):.0f} m"
    )
