"""Sample STAR-VLM's training examples clip by clip, balancing moving and other labels."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from msgspec import structs

from dopplerlens.core.geometry.velocity import MOTION_NAMES, Motion
from dopplerlens.core.questions.prompts import Task, format_numeric_answer
from dopplerlens.core.questions.records import Question
from dopplerlens.core.snapshots.dense_snapshot import read_dense_labels
from dopplerlens.core.snapshots.pixel_snapshot import ClipSample, LabelSnapshot, SampleLabels, SplitName
from dopplerlens.core.utils.errors import UserError

_MIN_CLIP_WEIGHT = 0.05  # the sampling weight of a clip without movers; with `labels / 2` movers it is 1.05
_MAX_DISTANCE_PX = 1e4  # exceeds any image's diagonal
_OTHER_CLASS_WEIGHT = 1e-3  # so that a label of the other class is selected only if none matches


class TrainingExample(NamedTuple):
    question: Question
    task: Task
    answer: str


def format_answers(
    motion: str | None, radial_mps: float | None, ego_mps: float | None
) -> dict[Task, str | None]:
    """Return each task's target reply, or None where its value is unknown."""
    return {
        "motion": motion,
        "radial": format_numeric_answer(radial_mps),
        "ego_speed": format_numeric_answer(ego_mps),
    }


class ExampleSampler:
    def __init__(
        self, snapshot: LabelSnapshot, split_name: SplitName, tasks: Iterable[Task], labels_per_clip: int
    ) -> None:
        self._snapshot = snapshot
        self._dense_labels = read_dense_labels(snapshot.directory) if split_name == "train" else []
        self._tasks = tuple(tasks)
        self._labels_per_class = labels_per_clip // 2
        self._clip_samples = [
            clip_sample
            for clip_sample in snapshot.get_samples(split_name)
            if snapshot.get_row_range(clip_sample)
        ]
        if not self._clip_samples:
            raise UserError(
                f"No {split_name} frame has a kept label. Loosen the filter, or choose other scenes."
            )
        mover_counts = np.array(
            [
                (snapshot.get_labels(clip_sample).motion == Motion.MOVING).sum()
                for clip_sample in self._clip_samples
            ]
        )
        weights = np.minimum(mover_counts / self._labels_per_class, 1) + _MIN_CLIP_WEIGHT
        self._probabilities = weights / weights.sum()

    def sample_examples(self, rng: np.random.Generator) -> list[TrainingExample]:
        """Return the examples for a random, class-balanced subset of the labels of one random clip."""
        clip_sample = self._clip_samples[rng.choice(len(self._clip_samples), p=self._probabilities)]
        is_moving = self._snapshot.get_labels(clip_sample).motion == Motion.MOVING
        mover_rows = rng.permutation(np.flatnonzero(is_moving))[: self._labels_per_class]
        other_rows = rng.permutation(np.flatnonzero(~is_moving))[: len(mover_rows) or self._labels_per_class]
        return self.build_examples(
            clip_sample, [*mover_rows, *other_rows], self._draw_labels(clip_sample, rng)
        )

    def _draw_labels(self, clip_sample: ClipSample, rng: np.random.Generator) -> SampleLabels:
        """Return the sample's labels, moved to random pixels of their masks if it has dense labels."""
        labels = self._snapshot.get_labels(clip_sample)
        if not (self._dense_labels and (dense_labels := self._dense_labels[clip_sample.number])):
            return labels
        indices, pixels = dense_labels.resample_pixels(
            clip_sample.clip[-1].camera, labels.uv, labels.motion, rng
        )
        uv, radial_mps = labels.uv.copy(), labels.radial_mps.copy()
        uv[indices] = pixels.uv
        radial_mps[indices] = pixels.get_radial_mps(self._snapshot.manifest.target)
        return structs.replace(labels, uv=uv, radial_mps=radial_mps)

    def select_fixed_examples(self, label_count: int) -> list[TrainingExample]:
        """Return the examples for `label_count` well-separated labels of one frame, half of them moving."""
        clip_sample = self._clip_samples[int(self._probabilities.argmax())]
        labels = self._snapshot.get_labels(clip_sample)
        selected_rows = list[int]()
        for index in range(min(label_count, len(labels.motion))):
            min_distance_px = np.linalg.norm(labels.uv[:, None] - labels.uv[selected_rows], axis=2).min(
                axis=1, initial=_MAX_DISTANCE_PX
            )
            matches_class = labels.motion == (Motion.STATIONARY if index % 2 else Motion.MOVING)
            selected_rows.append(int((min_distance_px * (matches_class + _OTHER_CLASS_WEIGHT)).argmax()))
        return self.build_examples(clip_sample, selected_rows)

    def build_examples(
        self, clip_sample: ClipSample, rows: Iterable[int], labels: SampleLabels | None = None
    ) -> list[TrainingExample]:
        """Return an example for each label in `rows` and each task whose answer is known.

        The ego speed question is repeated for each marked pixel, as at inference. `labels` replace the
        snapshot's.
        """
        labels = labels or self._snapshot.get_labels(clip_sample)
        target = self._snapshot.manifest.target
        examples = []
        for row in rows:
            u, v = labels.uv[row].tolist()
            radial_mps = None if np.isnan(labels.radial_mps[row]) else float(labels.radial_mps[row])
            answers = format_answers(MOTION_NAMES[labels.motion[row]], radial_mps, clip_sample.ego_speed_mps)
            question = Question(clip_sample.frame, u, v, clip_sample.clip, target)
            examples += [
                TrainingExample(question, task, answer) for task in self._tasks if (answer := answers[task])
            ]
        return examples
