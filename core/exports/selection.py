"""Selection of the labels to export, with counts of the excluded labels by reason."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from msgspec import Struct, structs

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import CameraRecord, Scene, SceneData
from dopplerlens.core.datasets.sensor_files import has_image
from dopplerlens.core.datasets.time_gaps import GAP_REASON, find_held_out_spans
from dopplerlens.core.exports.mask_labels import MaskPixelSampler
from dopplerlens.core.exports.named_sets import NamedSet
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.labels.bulk import LabelStore
from dopplerlens.core.labels.records import LABEL_COLUMNS, Label
from dopplerlens.core.questions.clip import CLIP_FRAMES, build_clip
from dopplerlens.core.questions.prompts import (
    HAS_VELOCITY_ANSWER_SQL,
    QuestionAnswerPair,
    build_question_pairs,
)
from dopplerlens.core.utils.database import Connection, count_rows_by, fetch_rows, load_rows
from dopplerlens.core.utils.progress import Progress
from dopplerlens.core.verdicts.application import (
    REVIEW_COLUMNS,
    ActiveVerdicts,
    attach_reviewed_labels,
    find_ego_labels,
    review_ego,
)
from dopplerlens.core.verdicts.log import VerdictLog

SAMPLE_SEED = 0
SELECTION_STAGE = "Choosing labels"
NO_GROUND_SPEED = "no_ground_speed"
NOT_FOUND = "not_found"  # the exclusion reason for a named set's missing labels
# A row per frame and camera. `view` is the sample index, and `gap` is the reason that its clip is unusable.
VIEW_COLUMNS = {"view": "INTEGER", "frame": "VARCHAR", "camera": "VARCHAR", "gap": "VARCHAR"}


class ExportOptions(Struct, frozen=True, kw_only=True):
    """The options of an export, in addition to its scenes and its cap."""

    reviewed_only: bool = False  # only accepted and corrected labels
    balance: bool = False  # as many moving as stationary pixel labels
    heading: bool = False  # a speed-and-heading question for each label with a velocity vector
    mask_pixels: bool = False  # query pixels from anywhere on a label's mask, instead of its radar return


DEFAULT_OPTIONS = ExportOptions()


def filter_to_named_set(
    database: Connection, dataset: Dataset, store: LabelStore, named_set: NamedSet
) -> set[str]:
    """Restrict `reviewed` and `outcomes` to `named_set`, and return its ego-speed label ids.

    Each ego-speed label gets a separate row, with no camera.
    """
    named_set.load_id_table(database)
    set_ego_labels = find_ego_labels(database, dataset, store, "in_set")
    unreviewed_rows = (structs.asdict(label) | {"verdict": "unreviewed"} for label in set_ego_labels)
    load_rows(database, "set_labels", LABEL_COLUMNS | REVIEW_COLUMNS, unreviewed_rows)
    database.execute(
        """DELETE FROM judged WHERE id NOT IN (SELECT id FROM in_set);
        DELETE FROM set_labels WHERE id IN (SELECT id FROM judged);
        INSERT INTO set_labels SELECT * EXCLUDE (origin, first_seq) FROM outcomes WHERE origin = 'ego';
        INSERT INTO set_labels BY NAME FROM reviewed SEMI JOIN in_set USING (id);
        DELETE FROM judged WHERE id NOT IN (SELECT id FROM set_labels);
        CREATE OR REPLACE VIEW reviewed AS FROM set_labels"""
    )
    return {label.id for label in set_ego_labels}


class ExportSample(NamedTuple):
    """One frame on one camera, whose complete clip is on disk."""

    scene: Scene
    clip: tuple[CameraRecord, ...]
    ego: Label | None  # None if the speed is unknown or was not kept
    label_count: int = 0


@dataclass
class ExportSelection:
    """The metadata of an export's labels. The pixel labels are `selected_labels` in `database`."""

    database: Connection
    target: VelocityFrame
    max_labels: int | None
    verdict_counts: Counter[str]
    uncovered_verdict_count: int
    excluded_counts: Counter[str]
    named_set: NamedSet | None = None
    options: ExportOptions = DEFAULT_OPTIONS
    pixel_sampler: MaskPixelSampler | None = None
    pixel_label_count: int = 0
    heading_question_count: int = 0
    row_count: int = 0
    samples: dict[int, ExportSample] = field(default_factory=dict)  # by the column `view`; empty for tables

    def iter_samples(
        self, sample_indices: Sequence[int] | None = None
    ) -> Iterator[tuple[ExportSample, list[Label]]]:
        """Yield the samples at `sample_indices`, or all samples, in order and with their pixel labels."""
        requested_indices = list(self.samples) if sample_indices is None else sorted(set(sample_indices))
        groups = groupby(self._fetch_labels(requested_indices), lambda row: row[0])
        for sample in (self.samples[sample_index] for sample_index in requested_indices):
            rows = next(groups)[1] if sample.label_count else ()
            labels = [label for _, label in rows]
            yield sample, self.pixel_sampler.move_labels(labels) if self.pixel_sampler else labels

    def build_pairs(self, sample: ExportSample, label: Label) -> list[QuestionAnswerPair]:
        return build_question_pairs(label, sample.clip, self.target, heading=self.options.heading)

    def _fetch_labels(self, sample_indices: list[int]) -> Iterator[tuple[int, Label]]:
        load_rows(
            self.database,
            "requested_samples",
            {"view": "INTEGER"},
            ({"view": sample_index} for sample_index in sample_indices),
        )
        query = f"""SELECT view, {", ".join(LABEL_COLUMNS)}
            FROM selected_labels SEMI JOIN requested_samples USING (view) ORDER BY view, length(id), id"""
        return ((row[0], Label(*row[1:])) for row in fetch_rows(self.database, query))


def select_labels(
    database: Connection,
    dataset: Dataset,
    store: LabelStore,
    log: VerdictLog,
    target: VelocityFrame,
    max_labels: int | None,
    progress: Progress,
    *,
    as_questions: bool,
    named_set: NamedSet | None = None,
    options: ExportOptions = DEFAULT_OPTIONS,
) -> ExportSelection:
    """Apply verdicts, `named_set`, `options` and `max_labels` to `store`, and return the selected labels."""
    progress(SELECTION_STAGE, 0)
    uncovered_count = attach_reviewed_labels(database, dataset, store, log)
    ego_ids = None
    if named_set:
        uncovered_count += count_rows_by(database, "verdict", "outcomes").total()
        ego_ids = filter_to_named_set(database, dataset, store, named_set)
        uncovered_count -= count_rows_by(database, "verdict", "outcomes").total()
    status_counts, excluded_counts = count_reviewed(database)
    selection = ExportSelection(
        database, target, max_labels, status_counts, uncovered_count, excluded_counts, named_set, options
    )
    if options.mask_pixels:
        selection.pixel_sampler = MaskPixelSampler(dataset, store.settings, log)
    if named_set:
        excluded_counts[NOT_FOUND] = count_rows_by(
            database, "'all'", "in_set ANTI JOIN reviewed USING (id)"
        ).total()
    if as_questions:
        samples = _build_samples(selection, dataset, store, log.get_source_verdicts("ego"), ego_ids, progress)
        _select_questions(selection, samples)
    else:
        splits = ({"scene": scene.name, "split": scene.split} for scene in store.scenes)
        load_rows(database, "splits", {"scene": "VARCHAR", "split": "VARCHAR"}, splits)
        _sample_labels(selection, "reviewed JOIN splits USING (scene) WHERE kept")
        selection.row_count = selection.pixel_label_count
    return selection


def count_reviewed(database: Connection) -> tuple[Counter[str], Counter[str]]:
    """Return verdict counts by status, and excluded label counts by reason.

    Call `attach_reviewed_labels` on `database` first.
    """
    excluded_counts = count_rows_by(database, "reason", "reviewed WHERE NOT kept AND verdict = 'unreviewed'")
    excluded_counts.update(count_rows_by(database, "verdict", "outcomes WHERE NOT kept"))
    return count_rows_by(database, "verdict", "outcomes"), excluded_counts


def join_labels_to_views(database: Connection, target: VelocityFrame) -> Counter[str]:
    """Create the view `sample_labels` by joining the kept labels to the table `views`.

    Its column `exclusion_reason` holds the reason that a label yields no question. Return the counts of those
    reasons.
    """
    answer_count_sql = f"(motion IS NOT NULL)::INT + (radial_{target}_mps IS NOT NULL)::INT"
    no_answer_reason_sql = f"if(radial_relative_mps IS NULL, 'no_answer', '{NO_GROUND_SPEED}')"
    database.execute(
        f"""CREATE OR REPLACE VIEW sample_labels AS
        SELECT *, {answer_count_sql} AS answer_count,
            coalesce(gap, if(answer_count = 0, {no_answer_reason_sql}, NULL)) AS exclusion_reason
        FROM reviewed JOIN views USING (frame, camera) WHERE kept"""
    )
    return count_rows_by(database, "exclusion_reason", "sample_labels WHERE exclusion_reason IS NOT NULL")


def format_relative_only_warning(count: int) -> str:
    return (
        f"{count:,} labels are left out: their scenes have no poses, so no speed over ground. "
        "Ask for the relative speed with --target relative."
    )


def try_build_clip(
    scene_data: SceneData, camera_record: CameraRecord | None, frame_count: int = CLIP_FRAMES
) -> tuple[tuple[CameraRecord, ...], str | None]:
    """Return the clip that ends at `camera_record`, and the reason that it is unusable or None."""
    if camera_record is None or not has_image(camera_record):
        return (camera_record,) if camera_record else (), "no_image"
    clip = build_clip(scene_data, camera_record, frame_count)
    return clip, "no_earlier_image" if len(clip) < CLIP_FRAMES else None


def _select_questions(selection: ExportSelection, samples: dict[int, ExportSample]) -> None:
    database = selection.database
    excluded_counts = selection.excluded_counts
    excluded_counts.update(join_labels_to_views(database, selection.target))
    _sample_labels(selection, "sample_labels WHERE exclusion_reason IS NULL")
    totals = database.execute(
        "SELECT view, count(*), sum(answer_count) FROM selected_labels GROUP BY 1"
    ).fetchall()
    label_counts = {sample_index: count for sample_index, count, _ in totals}
    is_capped = excluded_counts["over_cap"] > 0
    for sample_index, sample in samples.items():
        if sample_index in label_counts or (sample.ego and not is_capped):
            selection.samples[sample_index] = sample._replace(label_count=label_counts.get(sample_index, 0))
        elif sample.ego:
            excluded_counts["over_cap"] += 1
    ego_row_count = sum(sample.ego is not None for sample in selection.samples.values())
    if selection.options.heading:
        heading_rows = count_rows_by(database, "true", f"selected_labels WHERE {HAS_VELOCITY_ANSWER_SQL}")
        selection.heading_question_count = heading_rows.total()
    pixel_row_count = sum(answer_count for _, _, answer_count in totals) + selection.heading_question_count
    selection.row_count = ego_row_count + pixel_row_count


def _build_samples(
    selection: ExportSelection,
    dataset: Dataset,
    store: LabelStore,
    verdicts: ActiveVerdicts,
    ego_ids: Container[str] | None,
    progress: Progress,
) -> dict[int, ExportSample]:
    """Create the table `views`, with a row per frame and camera, and return the usable samples.

    `ego_ids` are the ids of the ego-speed labels to include, or None for all.
    """
    cameras = store.settings.resolve_cameras(dataset)
    rows: list[dict[str, object]] = []
    samples = {}
    train_scenes, val_scenes = (
        [scene for scene in dataset.scenes if scene.split == split] for split in ("train", "val")
    )
    held_out = find_held_out_spans(dataset, train_scenes, val_scenes)
    for scene_index, scene_data in enumerate(dataset.drives(store.scenes, cameras, boxes=False)):
        progress(SELECTION_STAGE, scene_index / len(store.scenes))
        for frame in scene_data.frames:
            reviewed_ego = review_ego(frame, verdicts)
            ego = reviewed_ego.label
            includes_ego = ego.kept and (ego_ids is None or ego.id in ego_ids)
            if includes_ego and selection.options.reviewed_only and reviewed_ego.status == "unreviewed":
                selection.excluded_counts["unreviewed"] += len(cameras)
                includes_ego = False
            for camera in cameras:
                clip, exclusion_reason = try_build_clip(scene_data, frame.camera_records.get(camera))
                if not exclusion_reason and scene_data.scene.split == "train":
                    is_near_held_out = held_out.is_near(
                        scene_data.scene, clip[0].timestamp_us, clip[-1].timestamp_us
                    )
                    exclusion_reason = GAP_REASON if is_near_held_out else None
                if exclusion_reason:
                    selection.excluded_counts[exclusion_reason] += includes_ego
                else:
                    samples[len(rows)] = ExportSample(scene_data.scene, clip, ego if includes_ego else None)
                rows.append({"view": len(rows), "frame": frame.id, "camera": camera, "gap": exclusion_reason})
    load_rows(selection.database, "views", VIEW_COLUMNS, rows)
    return samples


def _sample_labels(selection: ExportSelection, source: str) -> None:
    """Create `selected_labels` from the SQL `source`, according to the options and cap of `selection`.

    Corrected labels are taken first, then accepted ones, and then a seeded sample of the unreviewed ones.
    """
    database = selection.database
    options = selection.options
    conditions = {"unreviewed": "verdict <> 'unreviewed'"} if options.reviewed_only else {}
    conditions |= {"unknown_motion": "motion IS NOT NULL"} if options.balance else {}
    for exclusion_reason, condition in conditions.items():
        excluded_rows = count_rows_by(database, "true", f"{source} AND NOT ({condition})")
        selection.excluded_counts[exclusion_reason] += excluded_rows.total()
        source += f" AND {condition}"
    database.execute(f"CREATE VIEW eligible AS FROM {source}")
    class_counts = count_rows_by(database, "motion", "eligible")
    group_conditions = ["true"]  # each group gets `group_size` labels
    group_size = class_counts.total()
    if options.balance:
        group_conditions = ["motion = 'moving'", "motion = 'stationary'"]
        group_size = min(class_counts["moving"], class_counts["stationary"])
    uncapped_count = group_size * len(group_conditions)
    if selection.max_labels is not None:
        group_size = min(group_size, selection.max_labels // len(group_conditions))
    selection.pixel_label_count = group_size * len(group_conditions)
    selection.excluded_counts["unbalanced"] = class_counts.total() - uncapped_count
    selection.excluded_counts["over_cap"] = uncapped_count - selection.pixel_label_count
    if selection.pixel_label_count == class_counts.total():
        database.execute("CREATE VIEW selected_labels AS FROM eligible")
        return
    ids_sql = " UNION ALL ".join(_build_sample_sql(condition, group_size) for condition in group_conditions)
    database.execute(f"CREATE TABLE selected_labels AS FROM eligible SEMI JOIN ({ids_sql}) USING (id)")


def _build_sample_sql(condition: str, row_count: int) -> str:
    """Return SQL for the ids of `row_count` rows of `eligible` that satisfy the SQL `condition`."""
    # MD5 is stable across DuckDB versions. Each scene's lowest hash sorts first, so every scene is sampled.
    return f"""(
        WITH hashes AS (
                SELECT id, scene, verdict, md5_number_lower('{SAMPLE_SEED}' || id) AS hash
                FROM eligible WHERE {condition}),
            scene_minima AS (SELECT scene, min(hash) AS min_hash FROM hashes GROUP BY 1)
        SELECT id FROM hashes JOIN scene_minima USING (scene)
        ORDER BY verdict <> 'corrected', verdict <> 'accepted', hash > min_hash, hash, id LIMIT {row_count:d}
    )"""
