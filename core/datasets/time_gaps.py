"""Enforce a time gap between the training and held-out scenes of one recording."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import Scene

GAP_REASON = "between_parts"
# Twice the history that a scene of an own log reads beyond its ends, so the filters share no sweep either.
_GAP_US = 3_000_000


class HeldOutSpans:
    """The time span of each held-out scene's images or sweeps."""

    def __init__(self) -> None:
        self._spans_by_recording = defaultdict[str, dict[str, tuple[int, int]]](dict)

    def add_times(self, scene: Scene, times_us: Collection[int]) -> None:
        spans = self._spans_by_recording[scene.recording_id]
        bounds_us = [*times_us, *spans.get(scene.id, ())]
        spans[scene.id] = min(bounds_us), max(bounds_us)

    def is_near(self, scene: Scene, start_us: int, stop_us: int) -> bool:
        """Return whether the span is within `_GAP_US` of another held-out scene of the same recording."""
        return any(
            scene_id != scene.id and start_us <= last_us + _GAP_US and stop_us >= first_us - _GAP_US
            for scene_id, (first_us, last_us) in self._spans_by_recording[scene.recording_id].items()
        )


def find_held_out_spans(dataset: Dataset, train: Iterable[Scene], val: Iterable[Scene]) -> HeldOutSpans:
    """Return the spans of the scenes in `val` that share a recording with `train`, history included."""
    spans = HeldOutSpans()
    scenes = select_same_recording(val, train)
    for scene_data in dataset.drives(scenes, dataset.radars[:1], boxes=False) if scenes else ():
        times_us = [
            record.timestamp_us for records in scene_data.camera_records.values() for record in records
        ]
        times_us += [
            record.timestamp_us for records in scene_data.radar_records.values() for record in records
        ]
        spans.add_times(scene_data.scene, times_us)
    return spans


def select_same_recording(scenes: Iterable[Scene], other_scenes: Iterable[Scene]) -> list[Scene]:
    """Return the `scenes` that share a recording with one of `other_scenes`."""
    recording_ids = {scene.recording_id for scene in other_scenes}
    return [scene for scene in scenes if scene.recording_id in recording_ids]
