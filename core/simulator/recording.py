"""Runs simulator jobs in worker processes, and records the keyframes of nuScenes-style drives in them."""

from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial

import cv2
import joblib
import numpy as np

from dopplerlens.core.masks.instances import Instance
from dopplerlens.core.simulator.scenery.raycasting import SceneBuilder, create_scene_builder
from dopplerlens.core.simulator.sensors.camera import capture_image
from dopplerlens.core.simulator.sensors.radar import MAX_RANGE_M, Radar, SimulatedSweep
from dopplerlens.core.simulator.sensors.rig import (
    CAMERA_MOUNT,
    Rig,
    compute_keyframe_times_us,
    compute_sweep_times_us,
)
from dopplerlens.core.simulator.sensors.truth import CameraExposure, ReturnTruth, compute_return_truth
from dopplerlens.core.simulator.world.actors import EGO_INDEX
from dopplerlens.core.simulator.world.drive import DriveKey, plan_drive
from dopplerlens.core.utils.arrays import Floats, Ints
from dopplerlens.core.utils.progress import Cancelled

_ANNOTATION_RANGE_M = MAX_RANGE_M + 15  # so that every actor in radar range has a box
_JPEG_OPTIONS = (cv2.IMWRITE_JPEG_QUALITY, 90)
_MIN_PIXELS_PER_WORKER = 3_000_000  # rendering fewer does not pay for starting a process


@dataclass(frozen=True, eq=False)
class EncodedImage:
    time_us: int
    jpeg: bytes


@dataclass(frozen=True, eq=False)
class Keyframe:
    """The sensor data since the previous keyframe. Each sensor's last entry is the key sample."""

    index: int
    images: list[EncodedImage]
    sweeps: dict[str, list[SimulatedSweep]]  # by channel
    truth: dict[str, ReturnTruth]  # of each channel's last sweep
    nearby_actors: Ints
    visible_fractions: Floats  # of the nearby actors
    instances: tuple[Instance, ...]  # the true masks of the last image

    @property
    def time_us(self) -> int:
        return self.images[-1].time_us


def record_keyframes(drive_keys: list[DriveKey], rig: Rig) -> Generator[Keyframe, None, None]:
    """Yield every keyframe of every drive, in order. Closing the generator stops the workers."""
    jobs = [(key, index) for key in drive_keys for index in range(len(compute_keyframe_times_us(key)))]
    pixel_count = len(jobs) * (1 + rig.camera_sweeps) * rig.camera.width * rig.camera.height
    try:
        yield from run_in_workers(
            (partial(_record_keyframe, key, rig, index) for key, index in jobs),
            max_workers=1 + pixel_count // _MIN_PIXELS_PER_WORKER,
        )
    finally:
        _build_simulators.cache_clear()


@lru_cache(maxsize=1)
def _build_simulators(key: DriveKey) -> tuple[SceneBuilder, Radar]:
    drive = plan_drive(key)
    return create_scene_builder(drive), Radar(drive)


def _record_keyframe(key: DriveKey, rig: Rig, index: int) -> Keyframe:
    """Simulate the images and sweeps up to keyframe `index` of a drive, with their ground truth."""
    scene_builder, radar = _build_simulators(key)
    drive = scene_builder.drive
    images = []
    for time_us in rig.compute_image_times_us(key, index).tolist():
        time_s = time_us * 1e-6
        world_from_camera = drive.get_ego_state(time_s).world_from_ego @ CAMERA_MOUNT.ego_from_sensor
        scene = scene_builder.build_scene(time_s, world_from_camera[:3, 3])
        exposure = CameraExposure(
            time_us, rig.camera, world_from_camera, scene, drive.traffic.interpolate_state(time_s)
        )
        image = capture_image(drive, scene, rig.camera, world_from_camera, time_s)
        jpeg = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), _JPEG_OPTIONS)[1]
        images.append(EncodedImage(time_us, jpeg.tobytes()))

    sweeps = {
        mount.channel: [
            radar.simulate_sweep(mount, time_us)
            for time_us in compute_sweep_times_us(key, mount, index).tolist()
        ]
        for mount in rig.radars
    }
    truth = {
        channel: compute_return_truth(channel_sweeps[-1], exposure)
        for channel, channel_sweeps in sweeps.items()
    }
    centres_m = exposure.traffic.footprints.centre_m
    nearby_actors = np.flatnonzero(
        exposure.traffic.present & (np.abs(centres_m - centres_m[EGO_INDEX]) < _ANNOTATION_RANGE_M)
    )
    nearby_actors = nearby_actors[nearby_actors != EGO_INDEX]
    return Keyframe(
        index,
        images,
        sweeps,
        truth,
        nearby_actors,
        exposure.compute_visible_fractions(nearby_actors),
        exposure.compute_instances(image, drive.traffic.actor_types),
    )


_MAX_WORKERS = 8
_WORKER_IDLE_TIMEOUT_S = 5


def run_in_workers[Result](
    jobs: Iterable[Callable[[], Result]], max_workers: int
) -> Generator[Result, None, None]:
    """Yield results in order, from at most `max_workers` processes. Closing the generator stops them."""
    parallel = joblib.Parallel(
        min(joblib.cpu_count(), _MAX_WORKERS, max_workers),
        return_as="generator",
        batch_size=1,
        max_nbytes=None,
        idle_worker_timeout=_WORKER_IDLE_TIMEOUT_S,
    )
    results = parallel(joblib.delayed(job)() for job in jobs)
    try:
        for result in results:  # noqa: UP028 - `yield from` would close `results` before `finally` runs
            yield result
    finally:
        # An exception aborts the remaining jobs as `close` does, but without joblib's warning about them.
        with suppress(Cancelled):
            results.throw(Cancelled())
