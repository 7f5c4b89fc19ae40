from support.data import load_labelled_frame

from dopplerlens.core.questions.clip import question_at
from dopplerlens.core.questions.sensor_answers import build_probes


def build_frame_probes(project, index):
    labelled = load_labelled_frame(project, index)
    question = question_at(labelled.scene_data, "f", labelled.shot, 300, 100, "ground")
    return (
        labelled.scene_data,
        question,
        {probe.name: probe.question for probe in build_probes(labelled.scene_data, question)},
    )


def test_probes_change_one_input_and_keep_the_marked_image(project):
    scene_data, question, probes = build_frame_probes(project, 1)
    earlier, current, later = scene_data.camera_records["CAM_FRONT"][:3]
    assert [(s.path, s.timestamp_us) for s in probes["frame repeated"].clip] == [
        (current.path, earlier.timestamp_us),
        (current.path, current.timestamp_us),
    ]
    first, last = probes["time reversed"].clip
    assert (first.path, last) == (later.path, current)
    assert last.timestamp_us - first.timestamp_us == later.timestamp_us - current.timestamp_us
    assert (probes["arrow moved"].u, probes["arrow moved"].clip) == (220, question.clip)


def test_time_is_not_reversed_on_the_last_frame(project):
    assert "time reversed" not in build_frame_probes(project, 3)[2]
