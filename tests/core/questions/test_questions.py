from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs
from support.data import (
    StubDataset,
    find_kept_label,
    load_labelled_frame,
    load_scene_data,
    make_car_boxes,
    render_clip_images,
)

from dopplerlens.core import LabelSettings, UserError, open_project
from dopplerlens.core.questions.clip import build_clip, question_at
from dopplerlens.core.questions.prompts import (
    build_question_pairs,
    parse_motion_response,
    parse_speed_response,
)
from dopplerlens.core.questions.radar_answers import get_radar_answer
from dopplerlens.core.questions.sensor_answers import get_box_answer


@pytest.mark.parametrize(("u", "side"), [(200, np.max), (4, np.min)])
def test_the_arrow_is_drawn_after_resizing_with_its_tip_on_the_pixel(project, u, side):
    labelled = load_labelled_frame(project)
    earlier, last = render_clip_images(
        question_at(labelled.scene_data, "f", labelled.shot, u, 90, "ground"), (640, 640)
    )
    rows, columns = np.nonzero((last == (255, 0, 0)).all(axis=2))
    assert (side(columns), rows[columns == side(columns)].tolist(), np.ptp(columns)) == (2 * u, [320], 30)
    assert not (earlier == (255, 0, 0)).all(axis=2).any()


def test_clip_never_spans_a_missing_image(dataset_copy):
    scene_data = load_scene_data(open_project(dataset_copy))
    camera_records = [frame.camera_records["CAM_FRONT"] for frame in scene_data.frames]
    Path(camera_records[1].path).unlink()
    assert [len(build_clip(scene_data, camera_record)) for camera_record in camera_records[:4]] == [
        1,
        2,
        1,
        2,
    ]


def test_a_pixel_outside_the_image_is_refused(project):
    labelled = load_labelled_frame(project)
    with pytest.raises(UserError, match="outside the 320×180"):
        question_at(labelled.scene_data, "f", labelled.shot, float("nan"), 5, "ground")


def test_questions_name_their_reference_and_skip_what_is_unknown(project):
    labelled = load_labelled_frame(project)
    clip = build_clip(labelled.scene_data, labelled.shot)
    label = structs.replace(
        find_kept_label(project), u=160, v=45, radial_ground_mps=-0.001, radial_relative_mps=-7.126
    )
    _, radial = build_question_pairs(label, clip, "ground")
    assert (
        radial.answer == "0.00" and "(500, 250)" in radial.question and "over the ground" in radial.question
    )
    (radial,) = build_question_pairs(structs.replace(label, motion=None), clip, "relative")
    assert radial.answer == "-7.13" and "relative" in radial.question


@pytest.mark.parametrize(
    ("response", "motion", "speed"),
    [
        (" Stationary.", "stationary", None),
        ("It is not moving", "stationary", None),
        ("moving or stationary?", None, None),
        ("Moving at −4.25 m/s.", "moving", -4.25),
        ("not stationary", None, None),
        ("It isn't moving", "stationary", None),
        ("– 4.2", None, -4.2),
        ("approaching at 4.2 m/s", None, -4.2),
        ("30 km/h", None, None),
        ("between 3 and 5", None, None),
        (" 0.\nStep 2", None, 0),
    ],
)
def test_motion_and_speed_are_parsed_from_responses(response, motion, speed):
    assert (parse_motion_response(response), parse_speed_response(response)) == (motion, speed)


@given(st.floats(-70, 70))
def test_formatted_speed_round_trips(speed):
    assert parse_speed_response(f"{speed:.2f}") == pytest.approx(speed, abs=0.0051)


def test_radar_and_box_answer_for_a_cars_body_but_not_for_the_sky():
    labelled = StubDataset.from_constant_velocity(
        [(18, 0, -5), (60, 0.5, -5)], make_car_boxes((20, 0, -5))
    ).compute_labelled_frame(LabelSettings())
    radar, box = get_radar_answer(labelled, {}, 810, 455), get_box_answer(labelled, 810, 455)
    assert radar.evidence["depth_m"] == 18 and radar.motion == box.motion == "moving"
    assert box.radial_ground_mps == pytest.approx(-5, abs=0.02)
    for answer in (get_radar_answer(labelled, {}, 800, 100), get_box_answer(labelled, 800, 100)):
        assert (answer.motion, answer.radial_ground_mps) == (None, None)
