"""Tests that the SQL table of reviewed labels matches per-label verdict application."""

from contextlib import suppress
from dataclasses import replace
from random import Random

import pytest
from msgspec import structs
from support.data import load_labelled_frame

from dopplerlens.core import LabelSettings, UserError, judge
from dopplerlens.core.labels.bulk import LabelStore
from dopplerlens.core.labels.records import LABEL_COLUMNS, Label, make_ego_label
from dopplerlens.core.utils.database import create_database, load_rows, to_sql_literal
from dopplerlens.core.verdicts import application
from dopplerlens.core.verdicts.application import attach_judged_labels, create_manual_label
from dopplerlens.core.verdicts.schema import STATUSES, VERDICT_KINDS, apply_verdicts

MOTIONS = (None, "moving", "stationary")
ORPHAN_ID_REPLACEMENTS = (("RADAR_FRONT:0", "RADAR_FRONT:999"), ("RADAR_FRONT", "RADAR_BACK"))


def generate_labels(frame, rng):
    for number in range(600):
        relative_mps, ground_mps = (rng.choice([None, 0.0, 1.5, -8.1234]) for _ in range(2))
        identity_fields = (
            f"radar:{frame.id}:CAM_FRONT:RADAR_FRONT:{number}",
            frame.scene,
            frame.id,
            "CAM_FRONT",
        )
        values = (10.0, 20.0, 30.0, relative_mps, ground_mps, rng.choice(MOTIONS), "speed", 5.0)
        yield Label(
            *identity_fields,
            "radar",
            *values,
            *rng.choice([(True, None), (False, "ghost")]),
            0.5,
            "7",
            "static",
            3.0,
            1.0,
            2.0,
        )


def generate_verdicts(labels, rng):
    for label in rng.sample(labels, len(labels) // 4):
        moved = {"u": label.u and label.u + rng.choice([0, 0, 0, 0.5, 0.6])}
        judged_label = structs.replace(label, motion=rng.choice(MOTIONS), **moved)
        speed_mps = rng.choice([None, 0, 1.00005, 1.25, 1.3])
        with suppress(UserError):
            kind = rng.choice([*VERDICT_KINDS, "correct", "correct"])
            yield judge(judged_label, kind, speed_mps=speed_mps, motion=rng.choice(MOTIONS), note="é")


@pytest.mark.parametrize("per_snapshot", [600, 50_000])
def test_outcomes_table_matches_apply_verdicts(project, monkeypatch, per_snapshot):
    monkeypatch.setattr(application, "_EVENTS_PER_SNAPSHOT", per_snapshot)
    rng = Random(0)
    frames = load_labelled_frame(project).scene_data.frames
    stored = list(generate_labels(frames[0], rng))
    ego_mps = make_ego_label(frames[0]).ego_speed_mps
    added = [structs.replace(create_manual_label(frames[0], "CAM_FRONT", 1, 2), ego_speed_mps=ego_mps)]
    labels = [*stored, *map(make_ego_label, frames)]
    for reviewer in "abcabcab":
        log = replace(project.verdicts, reviewer=reviewer)
        log.record(generate_verdicts(labels, rng), overrule_others=rng.random() < 0.3)
    log.undo_batch(), project.verdicts.record([judge(added[0], "correct", speed_mps=2)])
    missing_label, other_radar_label = (
        structs.replace(stored[0], id=stored[0].id.replace(*pair)) for pair in ORPHAN_ID_REPLACEMENTS
    )
    log.record([judge(missing_label, "reject"), judge(other_radar_label, "reject")])

    database = create_database()
    scenes = project.dataset.scenes
    store = LabelStore(project.cache / "labels" / "synthetic", LabelSettings(), scenes)
    store.directory.mkdir(parents=True)
    load_rows(database, "stored", LABEL_COLUMNS, stored)
    database.execute(f"COPY stored TO {to_sql_literal(store.directory / 'part.parquet')}")
    assert attach_judged_labels(database, project.dataset, store, log) == 1
    query = f"SELECT verdict, if(kept, reviewer, ''), {', '.join(LABEL_COLUMNS)} FROM outcomes"
    assert (project.cache / "active_verdicts").exists() == (per_snapshot == 600)
    rows = database.execute(query).fetchall()
    actual = {row[2]: (*row[:2], Label(*row[2:])) for row in rows}
    assert actual.pop(missing_label.id)[0] == "stale"

    active_verdicts = log.get_active_verdicts()
    expected = [
        apply_verdicts(label, active_verdicts[label.id])
        for label in labels + added
        if label.id in active_verdicts
    ]
    assert actual == {
        row.label.id: (row.status, row.active_verdicts[-1].reviewer * row.label.kept, row.label)
        for row in expected
    }
    assert {row.status for row in expected} == set(STATUSES) - {"unreviewed"}
