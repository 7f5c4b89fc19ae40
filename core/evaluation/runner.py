"""Run a pixel model on a label snapshot, and save its predictions and scores. No project is required.

Each batch of answers is appended to a journal, so an interrupted run resumes. A journal line holds the
`PredictionRow`s of one question, under the key `replies`.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path

import msgspec
from msgspec import structs

from dopplerlens.core.evaluation.model_card import ModelCard, find_card
from dopplerlens.core.evaluation.predictions import (
    EGO,
    IMAGE_GAPS,
    PREDICTION_COLUMNS,
    PREDICTIONS_FILE,
    PredictionMetadata,
    PredictionRow,
    add_optional_tasks,
    choose_samples,
    format_ego_id,
    load_questions,
    write_predictions,
)
from dopplerlens.core.evaluation.scores import Scores, save_scores
from dopplerlens.core.evaluation.scoring import score_predictions
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.questions.radar_answers import RADAR
from dopplerlens.core.questions.records import Answer, Model, Question
from dopplerlens.core.snapshots.pixel_snapshot import LABEL_SOURCES, ClipSample, LabelSnapshot, LabelSource
from dopplerlens.core.utils.database import (
    Connection,
    build_glob_literal,
    connect,
    enable_disk_spilling,
    fetch_rows,
)
from dopplerlens.core.utils.errors import ModelError
from dopplerlens.core.utils.files import compute_digest
from dopplerlens.core.utils.progress import Progress, ignore_progress

_STAGE = "Asking the model"
_BATCH_DURATION_S = 5.0  # roughly bounds the delay of a stop, and the work lost in a crash
_ENCODER = msgspec.json.Encoder(enc_hook=float)  # a model may return NumPy scalars


def run_inference(
    database: Connection,
    model: Model,
    samples: Sequence[ClipSample],
    target: VelocityFrame,
    journal_path: Path,
    progress: Progress,
) -> None:
    """Create the table `predictions` from `questions`, running `model` on those not in the journal."""
    samples_by_number = {sample.number: sample for sample in samples}
    answered_count = _restore_journal(journal_path)
    batch_size = 1
    pixel_questions_sql = f"(FROM questions WHERE against <> '{EGO}')"
    ((question_count,),) = database.execute(f"SELECT count(*) FROM {pixel_questions_sql}").fetchall()
    rows = fetch_rows(
        database,
        f"""SELECT view, id, u, v,
            row_index IN (SELECT min(row_index) FROM {pixel_questions_sql} GROUP BY frame) AS is_first
        FROM {pixel_questions_sql} ORDER BY row_index OFFSET {answered_count}""",
    )
    with journal_path.open("ab") as file:
        for sample_number, group in groupby(rows, lambda row: row[0]):
            sample = samples_by_number[sample_number]
            pending_rows = list(group)
            while batch := pending_rows[:batch_size]:
                progress(_STAGE, answered_count / question_count)
                started_s = time.perf_counter()
                answers = model.answer(
                    [Question(sample.frame, u, v, sample.clip, target) for _, _, u, v, _ in batch]
                )
                if len(answers) != len(batch):
                    raise ModelError(f"The model gave {len(answers)} answers to {len(batch)} questions.")
                batch_size = max(
                    int(len(batch) * _BATCH_DURATION_S / (time.perf_counter() - started_s + 1e-3)), 1
                )
                lines = (
                    list(_iter_prediction_rows(answer, label_id, sample.frame if is_first else None))
                    for (_, label_id, _, _, is_first), answer in zip(batch, answers, strict=True)
                )
                file.write(_ENCODER.encode_lines({"replies": line} for line in lines))
                file.flush()
                answered_count = answered_count + len(batch)
                pending_rows = pending_rows[len(batch) :]
    struct_sql = ", ".join(f"{name} {sql_type}" for name, sql_type in PREDICTION_COLUMNS.items())
    database.execute(
        f"""CREATE TABLE predictions AS SELECT unnest(replies, recursive := true) FROM read_json(
            {build_glob_literal(journal_path.parent, journal_path.name)}, format = 'newline_delimited',
            hive_partitioning = false, columns = {{replies: 'STRUCT({struct_sql})[]'}})"""
    )


def _iter_prediction_rows(answer: Answer, label_id: str, frame: str | None) -> Iterator[PredictionRow]:
    """Yield the row for `answer`, and an ego-speed row if `frame` is set.

    Only a frame's first question sets `frame`, so the ego speed is scored once per frame.
    """
    low, high = answer.radial_interval_mps or (None, None)
    yield PredictionRow(
        label_id,
        motion=answer.motion,
        moving_probability=answer.moving_probability,
        radial_ground_mps=answer.radial_ground_mps,
        radial_relative_mps=answer.radial_relative_mps,
        radial_low_mps=low,
        radial_high_mps=high,
        velocity_x_mps=answer.velocity_x_mps,
        velocity_y_mps=answer.velocity_y_mps,
        velocity_std_mps=answer.velocity_std_mps,
        untuned=answer.untuned,
    )
    if frame is not None:
        low, high = answer.ego_interval_mps or (None, None)
        yield PredictionRow(
            format_ego_id(frame), ego_speed_mps=answer.ego_speed_mps, ego_low_mps=low, ego_high_mps=high
        )


def _restore_journal(journal_path: Path) -> int:
    """Return the count of complete journal lines, one per question, and truncate a partial line."""
    answered_count = valid_bytes = 0
    with journal_path.open("a+b") as file:
        file.seek(0)
        for line in file:
            if not line.endswith(b"\n") or b"\0" in line:
                break
            answered_count = answered_count + 1
            valid_bytes = valid_bytes + len(line)
        file.truncate(valid_bytes)
    return answered_count


def evaluate_snapshot(
    model: Model,
    name: str,
    snapshot: LabelSnapshot,
    run: Path,
    progress: Progress = ignore_progress,
    *,
    card: ModelCard | None = None,
    max_questions: int | None = None,
    left_out: Mapping[str, int] | None = None,
    weights_version: str = "",
) -> Scores:
    """Run `model` on the held-out questions, and save the predictions and the scores in `run`.

    `card` defaults to the one in `run`. An interrupted call resumes if `weights_version`, any identifier of
    the model's state such as its step, is unchanged. `left_out` adds the caller's exclusion counts to the
    report.
    """
    card = card or find_card(run)
    label_sources, allowed_gaps = get_evaluation_scope(name, card)
    samples, frames_left_out = choose_samples(snapshot, card, allowed_gaps)
    metadata = PredictionMetadata(name=name, card=card, left_out={**(left_out or {}), **frames_left_out})
    with connect() as database, enable_disk_spilling(database, run):
        metadata = prepare_questions(database, metadata, snapshot, samples, label_sources, max_questions)
        run.mkdir(parents=True, exist_ok=True)
        journal_path = run / f"answers-{compute_digest((metadata, weights_version))}.jsonl"
        run_inference(database, model, samples, metadata.target, journal_path, progress)
        untuned = bool(database.execute("SELECT bool_or(untuned) FROM predictions").fetchall()[0][0])
        scores = save_and_score(database, structs.replace(metadata, untuned=untuned), run, progress)
    for finished_journal in run.glob("answers-*.jsonl"):
        finished_journal.unlink()
    return scores


def get_evaluation_scope(name: str, card: ModelCard | None) -> tuple[Sequence[LabelSource], Sequence[str]]:
    """Return the label sources to score a model against, and the image gaps that it tolerates."""
    is_radar = name == RADAR and not (card and card.snapshot_hash)  # a training run may have any name
    return (("boxes",), IMAGE_GAPS) if is_radar else (LABEL_SOURCES, ())  # not against its own labels


def prepare_questions(
    database: Connection,
    metadata: PredictionMetadata,
    snapshot: LabelSnapshot,
    samples: Sequence[ClipSample],
    label_sources: Sequence[LabelSource],
    max_questions: int | None,
) -> PredictionMetadata:
    """Create the SQL view `questions`, and return `metadata` with the snapshot's details."""
    manifest = snapshot.manifest
    is_sample = load_questions(database, snapshot, samples, label_sources, max_questions)
    return structs.replace(
        metadata,
        target=manifest.target,
        snapshot_hash=manifest.hash,
        simulated=manifest.simulated,
        max_questions=max_questions if is_sample else None,
    )


def save_and_score(
    database: Connection, metadata: PredictionMetadata, run: Path, progress: Progress = ignore_progress
) -> Scores:
    """Save the predictions and the scores of a `database` that has `questions` and `predictions`."""
    write_predictions(database, add_optional_tasks(database, metadata), run / PREDICTIONS_FILE, progress)
    progress("Scoring", 0)
    save_scores(run, scores := score_predictions(run))
    return scores
