from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dopplerlens.core import open_project
from dopplerlens.core.radar.imported_proposals import (
    import_centres,
    list_centres,
    read_centres,
    remove_centres,
)
from dopplerlens.core.radar.proposer import Proposer
from dopplerlens.core.scenes.labels import list_radar_frame_objects
from dopplerlens.core.utils.errors import UserError


@pytest.fixture
def project(simulated_kradar, tmp_path):
    return open_project(simulated_kradar, tmp_path / "project")


@pytest.fixture
def scene_data(project):
    return next(project.dataset.drives(project.dataset.scenes[:1]))


@pytest.fixture
def import_centres_text(project, scene_data, tmp_path):
    def import_text(text, name=""):
        (sheet := tmp_path / "mine.csv").write_text(text.replace("ID", scene_data.frames[10].id), "utf-8")
        return import_centres(project.dataset, project.folder, sheet, name)

    return import_text


def test_centres_are_sorted_by_score_and_stored_under_dataset_frame_ids(
    project, scene_data, import_centres_text
):
    frame = scene_data.frames[10].id
    short = "/".join(str(int(part)) for part in frame.split("/"))
    text = (
        f"Title\nFrame;X (m);y_m;z_m;Score;velocity\nID;12,5;−1;;20%;3\n{short};30;2;0,5;0,9;3\n99/1;1;1;;;\n"
    )
    _, warnings = import_centres_text(text, "../Mine é")
    rows = read_centres(project.folder, "../mine É").get_centres(frame)
    np.testing.assert_allclose(rows, [[30, 2, 0.5, 0.9], [12.5, -1, np.nan, 0.2]], rtol=1e-6)
    assert "Frames left out: 1" in warnings[0] and warnings[1] == "Columns not read: velocity."
    assert [imported.description for imported in list_centres(project.folder)] == [
        "../Mine é: 2 centres in 1 frames"
    ]
    with pytest.raises(UserError, match="has centres called"):
        import_centres_text(text, "../MINE é")
    remove_centres(project.folder, "../Mine é")
    with pytest.raises(UserError, match="Imported: none"):
        read_centres(project.folder, "../Mine é")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("ID,1,2,0.5\nID,,2,0.5", "row 3: x_m is ''"),
        ("ID,1,nan,0.5", "y_m is 'nan'"),
        ("ID,1200,2,0.5", "within 320"),
        ("ID,1,2,87", "from 0 to 1"),
        (",1,2,0.5", "names no frame"),
        ("7,1,2,0.5", "no frame of this dataset"),
        ("", "has no centres"),
    ],
)
def test_a_bad_sheet_stores_nothing(project, import_centres_text, rows, message):
    with pytest.raises(UserError, match=message):
        import_centres_text(f"frame,x_m,y_m,score\n{rows}")
    assert not list_centres(project.folder)


def test_limits_and_a_newer_format(project, scene_data, import_centres_text):
    text = "frame,x_m,y_m,score\n" + "".join(f"ID,{index},0,{index / 100}\n" for index in range(70))
    kept, warnings = import_centres_text(text)
    assert (
        kept.get_centres(scene_data.frames[10].id)[:, 0].tolist() == list(range(69, 5, -1))
        and "6" in warnings[0]
    )
    (stored,) = (project.folder / "proposals").iterdir()
    stored.write_text(stored.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(UserError, match="newer"):
        read_centres(project.folder, "mine")


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(["ID", "1/", "1", "-2.5", "1e999", "%", "é", '"', ",", ",", "\n"]), max_size=14)
)
def test_any_text_is_imported_or_raises_user_error(project, import_centres_text, pieces):
    with suppress(UserError):
        remove_centres(
            project.folder,
            import_centres_text("frame,x_m,y_m,score\nID,1,1,1\n" + "".join(pieces)).imported.name,
        )


def test_box_centre_gets_its_radial_speed_and_a_centre_without_returns_gets_nan(project, scene_data):
    radar = project.dataset.radars[0]
    # At long range, a car's returns have the same bearing and radial speed as its centre.
    car = max(
        (candidate for candidate in list_radar_frame_objects(scene_data, radar)[10] if candidate.in_region),
        key=lambda e: e.range_m,
    )
    rows = np.array([[car.x_m, car.y_m, np.nan, np.nan], [-50, 0, 0, 0.9]])
    proposals = Proposer(project.dataset).associate_imported(
        scene_data, scene_data.frames[10].radar_records[radar], "mine", rows
    )
    assert proposals.radial_relative_mps[0] == pytest.approx(car.range_rate_mps, abs=0.3)
    assert np.isnan(proposals.radial_relative_mps[1]) and set(proposals.proposal_indices) == {-1, 0}
    assert proposals.centres_m[:, :2] == pytest.approx(rows[:, :2], abs=1e-4)
