from pathlib import Path

import cv2
import numpy as np
import pytest
from msgspec import structs
from support import fault_injection
from support.data import load_scene_data
from support.logs import CAR_MPS, edit_text, write_log
from support.truckscenes import convert_to_truckscenes

from dopplerlens.core import LabelSettings, open_project
from dopplerlens.core.evaluation.tasks import EGO_SPEED, MOTION, RADIAL, TASKS
from dopplerlens.core.failures.causes.diagnosis import Diagnoser
from dopplerlens.core.failures.records import Case
from dopplerlens.core.scenes.labels import list_radar_frame_objects
from dopplerlens.core.scenes.ontology import VELOCITY, answers_for

CAMERA = frozenset(["camera"])
RADAR = frozenset(["radar"])
BOXES = LabelSettings(source="boxes")
TASKS_BY_NAME = {(kind, task.name): task for kind, tasks in TASKS.items() for task in tasks}
FRAME_INDEX = 10


def make_case(project, frame_index, field, kind="pixel", **case_fields):
    scene_data = load_scene_data(project)
    frame = scene_data.frames[frame_index].id
    location_fields = {
        "scene": scene_data.scene,
        "frame": frame,
        "frame_index": frame_index,
        "camera": project.dataset.cameras[0],
    }
    return Case(
        **{"id": f"manual:{frame}::0"} | location_fields | case_fields,
        kind=kind,
        task=TASKS_BY_NAME[kind, field],
    )


def make_label_case(project, label, predicted_mps, target="ground"):
    truth = {RADIAL: getattr(label, f"radial_{target}_mps")}
    predicted = {} if predicted_mps is None else {RADIAL: predicted_mps}
    location_fields = {
        "id": label.id,
        "pixel": (label.u, label.v),
        "range_m": label.depth_m,
        "target": target,
    }
    return make_case(
        project,
        project.dataset.find_frame(label.frame)[1],
        RADIAL,
        truth=truth,
        predicted=predicted,
        **location_fields,
    )


def suggest_cause(project, case, modalities=CAMERA):
    return Diagnoser(project, LabelSettings(), modalities).suggest(case)


class SyntheticLog:
    """Log with the ego at 10 m/s behind a car at 6 m/s, and a chequerboard camera image.

    The car is row 0 of each sweep.
    """

    def __init__(self, directory, **options):
        self.directory = directory
        write_log(directory, **{"poses": True} | options)
        self.write_image((np.indices((90, 160)) // 6).sum(axis=0) % 2 * 150 + 30)

    def write_image(self, grey):
        (self.directory / "camera").mkdir(exist_ok=True)
        cv2.imwrite(str(self.directory / f"camera/{FRAME_INDEX:04d}.jpg"), grey.astype(np.uint8))

    def update_sweeps(self, change, frames=range(20)):
        for index in frames:
            path = self.directory / f"radar/{index:04d}.csv"
            header = path.read_text().splitlines()[0]
            rows = np.loadtxt(path, delimiter=",", skiprows=1)
            np.savetxt(path, change(rows), delimiter=",", header=header, comments="")

    def suggest_cause(self, source, predicted_mps, modalities, target="ground"):
        """Return the suggestion for the car's label."""
        project = open_project(self.directory)
        labelled = project.frame(
            load_scene_data(project).frames[FRAME_INDEX].id, settings=LabelSettings(source=source)
        )
        return suggest_cause(
            project, make_label_case(project, labelled.labels.rows()[0], predicted_mps, target), modalities
        )


@pytest.fixture
def log(tmp_path):
    return SyntheticLog(tmp_path / "log")


@pytest.mark.parametrize("source", ["radar", "boxes"])
@pytest.mark.parametrize("modalities", [CAMERA, RADAR, CAMERA | RADAR])
def test_valid_data_suggests_a_model_error(log, source, modalities):
    cause, evidence = log.suggest_cause(source, 0.0, modalities)
    assert cause == "model"
    assert "m/s" in evidence[0] and "agrees with the label" in evidence[0]


@pytest.mark.parametrize(
    ("low", "high", "expected_text"),
    [(150, 175, "strong haze"), (100, 200, "mild haze"), (5, 20, "dark"), (245, 255, "Glare")],
)
def test_low_visibility_is_suggested_only_for_a_camera_model(log, low, high, expected_text):
    log.write_image((np.indices((90, 160)) // 6).sum(axis=0) % 2 * (high - low) + low)
    cause, evidence = log.suggest_cause("boxes", 0.0, CAMERA)
    assert cause == "camera_blind" and expected_text in evidence[0]
    assert log.suggest_cause("boxes", 0.0, RADAR).cause == "model"


def test_textureless_white_surface_is_not_low_visibility(log):
    image = np.full((90, 160), 30)
    image[30:65, 62:90] = 215
    log.write_image(image)
    cause, evidence = log.suggest_cause("boxes", 0.0, CAMERA)
    assert cause == "model" and any("plain" in sentence for sentence in evidence)


def test_missing_returns_are_suggested_only_for_a_radar_model(log):
    log.update_sweeps(lambda rows: rows[1:])
    assert log.suggest_cause("boxes", None, RADAR).cause == "no_return"
    assert log.suggest_cause("boxes", 0.0, CAMERA).cause == "model"


def test_a_nearer_vehicle_at_the_pixel_is_a_wrong_association(log):
    for index in range(20):  # It approaches at 5 m/s, and is halfway to the car at FRAME_INDEX.
        oncoming_row = [18 - 1.5 * (index - FRAME_INDEX), 1, 0, -15]
        log.update_sweeps(lambda rows, row=oncoming_row: np.vstack([rows, row]), [index])
    cause, evidence = log.suggest_cause("boxes", -5.0, RADAR)
    assert cause == "wrong_association" and "m from the object" in evidence[0]
    assert log.suggest_cause("boxes", 0.0, RADAR).cause != "wrong_association"


def test_a_label_that_its_track_contradicts_is_suspect(log):
    log.update_sweeps(lambda rows: rows + np.outer(np.arange(len(rows)) == 0, [0, 0, 0, 3]))
    cause, evidence = log.suggest_cause("radar", CAR_MPS, CAMERA)
    assert cause == "suspect_label" and "agrees with the model" in evidence[0]


def test_doppler_wrap_is_distinguished_from_a_wrong_label(dataset_copy):
    project = open_project(dataset_copy)
    scene_data = load_scene_data(project)
    rows = project.frame(scene_data.frames[2].id).labels.rows()
    before = min(
        (row for row in rows if row.kept and row.depth_m < 50), key=lambda row: row.radial_relative_mps
    )
    fault_injection.wrap_scene_doppler(project, scene_data, 1.5 * abs(before.radial_relative_mps))
    after = next(row for row in project.frame(before.frame).labels.rows() if row.id == before.id)
    assert (
        suggest_cause(project, make_label_case(project, after, before.radial_ground_mps)).cause
        == "doppler_wrap"
    )


def test_displaced_box_makes_adjacent_frame_speeds_suspect(dataset_copy):
    project = open_project(dataset_copy)
    frames = load_scene_data(project).frames
    before = min(project.frame(frames[1].id, settings=BOXES).labels.rows(), key=lambda row: row.depth_m)
    ahead_m = 4 * frames[1].world_from_ego[:2, 0]
    fault_injection.move_boxes(project, {(frames[2].id, before.id.rpartition(":")[2]): ahead_m})
    project = open_project(dataset_copy)
    after = next(
        row for row in project.frame(before.frame, settings=BOXES).labels.rows() if row.id == before.id
    )
    assert (
        suggest_cause(project, make_label_case(project, after, before.radial_ground_mps)).cause
        == "suspect_label"
    )


def test_a_box_in_front_is_an_occlusion(log):
    def add_van(text):
        header, *rows = (line.split(",") for line in text.splitlines())
        vans = [dict(zip(header, row, strict=True)) for row in rows]
        vans = [van | {"track": "van", "x_m": str(float(van["x_m"]) - 8)} for van in vans]
        return text + "".join(",".join(van.values()) + "\n" for van in vans)

    edit_text(log.directory / "tracks.csv", add_van)
    cause, evidence = log.suggest_cause("boxes", 0.0, CAMERA)
    assert cause == "occlusion" and "% of the object from the camera" in evidence[0]


@pytest.mark.parametrize(("true_mps", "cause"), [(10.0, "model"), (4.0, "suspect_label")])
def test_ego_speed_is_checked_against_neighbouring_frames(log, true_mps, cause):
    project = open_project(log.directory)
    case = make_case(
        project, FRAME_INDEX, EGO_SPEED, truth={EGO_SPEED: true_mps}, predicted={EGO_SPEED: 12.0}
    )
    assert suggest_cause(project, case).cause == cause


def make_scene_case(project, score=0.9, error_mps=0.0):
    """Return a case with one proposal, on the nearest moving object, and that object."""
    mover = answers_for(
        list_radar_frame_objects(load_scene_data(project), project.dataset.radars[0])[FRAME_INDEX]
    )[1]
    predicted_mps = mover.range_rate_mps + error_mps
    proposals = np.array([[mover.x_m, mover.y_m, 0, score, predicted_mps]])
    answers = {"truth": {VELOCITY: mover.range_rate_mps}, "predicted": {VELOCITY: predicted_mps}}
    return make_case(project, FRAME_INDEX, VELOCITY, "scene", proposals=proposals, **answers), mover


@pytest.mark.parametrize(
    ("score", "periods", "cause"),
    [
        (0.9, 0, "model"),
        (0.1, 0, "proposal_missed"),
        (0.9, 2, "doppler_wrap"),
        (0.9, 1.5, "wrong_association"),
    ],
)
def test_scene_case_is_diagnosed_from_the_proposal_on_its_mover(simulated_kradar, score, periods, cause):
    project = open_project(simulated_kradar)
    case, _ = make_scene_case(project, score, periods * project.dataset.doppler_period_mps)
    assert suggest_cause(project, case, RADAR).cause == cause


def test_a_mover_without_returns_explains_a_missed_proposal(log):
    log.update_sweeps(lambda rows: rows[1:])
    project = open_project(log.directory)
    assert suggest_cause(project, make_scene_case(project, score=0.1)[0], RADAR).cause == "no_return"


def test_a_scene_label_that_its_neighbours_contradict_is_suspect(log):
    original, _ = make_scene_case(open_project(log.directory))

    def move_track(text):
        header, *rows = (line.split(",") for line in text.splitlines())
        rows[FRAME_INDEX + 1][header.index("x_m")] = str(
            float(rows[FRAME_INDEX + 1][header.index("x_m")]) - 1
        )
        return "".join(",".join(row) + "\n" for row in (header, *rows))

    edit_text(log.directory / "tracks.csv", move_track)
    project = open_project(log.directory)
    case = structs.replace(
        make_scene_case(project)[0], predicted=original.predicted, proposals=original.proposals
    )
    assert suggest_cause(project, case, RADAR).cause == "suspect_label"


def test_missing_data_is_reported_without_raising(tmp_path):
    log = SyntheticLog(tmp_path / "log", poses=False, tracks=False)
    (log.directory / f"camera/{FRAME_INDEX:04d}.jpg").write_bytes(b"no image")
    cause, evidence = log.suggest_cause("radar", 3.0, CAMERA, "relative")
    assert cause == "model"
    assert "image is absent or damaged" in " ".join(evidence) and "no boxes" in " ".join(evidence)
    project = open_project(log.directory)
    manual_case = make_case(
        project, FRAME_INDEX, MOTION, pixel=(80.0, 45.0), truth={MOTION: "moving"}, predicted={}
    )
    assert "no depth" in " ".join(suggest_cause(project, manual_case, RADAR).evidence)
    missing_frame_case = structs.replace(manual_case, frame="gone")
    assert suggest_cause(project, missing_frame_case).evidence[0].startswith("Nothing could be checked")


@pytest.mark.parametrize("as_trucks", [False, True])
def test_a_damaged_sweep_is_no_return_for_a_radar_model(dataset_copy, tmp_path, as_trucks):
    project = open_project(
        convert_to_truckscenes(dataset_copy, tmp_path / "trucks") if as_trucks else dataset_copy
    )
    labelled = project.frame(load_scene_data(project).frames[1].id, settings=BOXES)
    case = make_label_case(project, labelled.labels.rows()[0], None)
    for radar_record in labelled.radar_records:
        Path(radar_record.path).write_bytes(b"damaged")
    cause, evidence = suggest_cause(project, case, RADAR)
    assert cause == "no_return" and "damaged" in evidence[0]
    assert suggest_cause(project, case, CAMERA).cause != "no_return"
