import pickle

import numpy as np
import pytest

from dopplerlens.core import UserError, judge, open_project
from dopplerlens.core.datasets.calibration import (
    ALL_SCENES,
    FILE,
    ExtrinsicOffset,
    save_extrinsic_offset,
    set_active_calibration,
)
from dopplerlens.core.datasets.summary import summarize_dataset


def label_first_frames(project):
    scene_data_iterator = project.dataset.drives(project.dataset.scenes)
    return [project.frame(scene_data.frames[0].id) for scene_data in scene_data_iterator]


def compute_shift_px(before, after):
    """Return the (u, v) displacement in pixels of the label nearest to the image centre."""
    index = np.abs(before.labels.uv[:, 0] - 160).argmin()
    return after.labels.uv[after.labels.keys.index(before.labels.keys[index])] - before.labels.uv[index]


@pytest.mark.parametrize(
    ("offset", "axis", "sign"),
    [
        (ExtrinsicOffset(yaw_deg=1), 0, -1),
        (ExtrinsicOffset(pitch_deg=1), 1, 1),
        (ExtrinsicOffset(right_m=1), 0, -1),
        (ExtrinsicOffset(down_m=1), 1, -1),
    ],
)
def test_extrinsic_offset_shifts_only_its_scene_in_the_documented_direction(
    project, simulated, offset, axis, sign
):
    before = label_first_frames(project)
    save_extrinsic_offset(project.folder, "mine", "CAM_FRONT", before[0].frame.scene, offset)
    after = label_first_frames(open_project(simulated, project.folder))
    assert compute_shift_px(before[0], after[0])[axis] * sign > 1
    assert not compute_shift_px(before[1], after[1]).any()


def test_override_applies_to_exports_and_makes_verdicts_stale_while_active(project, simulated, tmp_path):
    label = next(row for row in label_first_frames(project)[1].labels.rows() if row.kept and 50 < row.u < 270)
    project.verdicts.record([judge(label, "accept")])
    assert project.export(tmp_path / "a.csv")["verdicts"] == {"accepted": 1}
    save_extrinsic_offset(project.folder, "mine", "CAM_FRONT", ALL_SCENES, ExtrinsicOffset(yaw_deg=1))
    offset_project = open_project(simulated, project.folder)
    manifest = offset_project.export(tmp_path / "b.csv")
    assert (
        manifest["verdicts"] == {"stale": 1}
        and summarize_dataset(offset_project.dataset).calibration == "mine"
    )
    assert manifest["calibration"]["nudges"]["CAM_FRONT"][ALL_SCENES]["yaw_deg"] == 1
    assert pickle.loads(pickle.dumps(offset_project.dataset)).compute_signature(
        []
    ) == offset_project.dataset.compute_signature([])
    set_active_calibration(project.folder, "")
    assert open_project(simulated, project.folder).export(tmp_path / "c.csv")["verdicts"] == {"accepted": 1}


def test_invalid_calibration_names_and_files_raise_user_errors(project, simulated):
    with pytest.raises(UserError, match="a name"):
        save_extrinsic_offset(project.folder, " ", "CAM_FRONT", ALL_SCENES, ExtrinsicOffset())
    with pytest.raises(UserError, match="No calibration is called 'x'"):
        set_active_calibration(project.folder, "x")
    for content, message in [
        ('{"format": 3}', "newer"),
        ('{"format": 1, "overrides": {"a": {"c": {"*": {"yaw": 1}}}}}', "yaw"),
    ]:
        (project.folder / FILE).write_text(content)
        with pytest.raises(UserError, match=message):
            open_project(simulated, project.folder)
