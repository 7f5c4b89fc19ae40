import atexit
import gc
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, given, settings, strategies

from dopplerlens.core import open_project
from dopplerlens.core.datasets.validation.validator import validate_dataset
from dopplerlens.core.simulator import simulate_kradar, simulate_nuscenes
from dopplerlens.training import disable_openmp_spinning

disable_openmp_spinning()  # Limit CPU threads as a job does, since many tests train in this process.

TESTS_DIRECTORY = Path(__file__).parent
REAL_NUSCENES_DIRECTORY = TESTS_DIRECTORY.parents[1] / "shared" / "data" / "nuscenes"
FROZEN_MODULE_COUNT = pytest.StashKey[int]()
atexit.register(gc.unfreeze)  # Extension modules report frozen objects as leaks.

if not os.environ.get("DISPLAY"):
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Run Hypothesis once. Its first run warns if `gc.freeze` hides the referrers of its generator."""
    given(strategies.none())(lambda _: None)()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Assign one xdist group per file, and one to all GUI tests so that they never compete for focus."""
    for item in items:
        is_gui_test = item.path.is_relative_to(TESTS_DIRECTORY / "app" / "gui")
        item.add_marker(pytest.mark.xdist_group("window" if is_gui_test else item.path.stem))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """After large imports, exclude the surviving objects from garbage collection.

    A full collection would otherwise traverse torch and transformers, and every training run requests one.
    """
    if len(sys.modules) > item.session.stash.get(FROZEN_MODULE_COUNT, 0) + 200:
        item.session.stash[FROZEN_MODULE_COUNT] = len(sys.modules)
        gc.collect()
        gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def widget_application(qapp):
    """Create the QApplication first: rendering an image would create one without widget support."""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("DOPPLERLENS_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("DOPPLERLENS_REVIEWER", "tester")
    return tmp_path / "home"


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """A function that calls `build(path)` in only the first xdist worker to request `name`.

    It returns `path`, which is in a directory that the workers share.
    """
    base_directory = tmp_path_factory.getbasetemp()
    shared_directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory

    def get_or_build(name, build):
        path = shared_directory / "shared" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        completion_flag = path.with_suffix(".complete")
        with FileLock(path.with_suffix(".lock")), pytest.MonkeyPatch.context() as patch:
            if not completion_flag.exists():
                patch.setenv("DOPPLERLENS_HOME", str(path.with_suffix(".home")))
                build(path)
                completion_flag.touch()
        return path

    return get_or_build


@pytest.fixture(scope="session")
def simulated(build_once):
    """Two short simulated nuScenes scenes, in a directory whose name requires quoting."""

    def simulate_and_label(directory):
        simulate_nuscenes(directory, scenes=2, seed=0, seconds=2, image_width=320)
        # In a new checkout, labelling first compiles the tracker, which could exceed a GUI test's timeout.
        open_project(directory, directory.parent / "project").label()

    return build_once("nuscenes/drive's [é] data", simulate_and_label)


@pytest.fixture(scope="session")
def simulated_kradar(build_once):
    """Two K-Radar sequences of 13 frames, with images and wrapped Doppler."""
    return build_once("kradar/k-radar's [é] data", partial(simulate_kradar, scenes=2, seed=2, seconds=1.3))


@pytest.fixture
def dataset_copy(simulated, tmp_path):
    """A copy of the simulated dataset that a test may modify."""
    return shutil.copytree(simulated, tmp_path / "copy")


@pytest.fixture(scope="session")
def validated_cache(simulated, build_once):
    """The cache directory of a project in which the simulated dataset is indexed and validated."""
    directory = build_once("validated", lambda path: validate_dataset(open_project(simulated, path).dataset))
    return directory / "cache"


@pytest.fixture
def project(simulated, validated_cache, tmp_path):
    """A new project on the simulated dataset. A copied cache saves indexing and validating it."""
    directory = tmp_path / "it's a [project]"
    shutil.copytree(validated_cache, directory / "cache")
    return open_project(simulated, directory)


@pytest.fixture(scope="session")
def real_nuscenes():
    if not REAL_NUSCENES_DIRECTORY.is_dir():
        pytest.skip("needs real nuScenes scenes")
    return REAL_NUSCENES_DIRECTORY


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from support.tiny_qwen import save_tiny_qwen

    return save_tiny_qwen(tmp_path_factory.mktemp("tiny-qwen"))


@pytest.fixture(scope="session")
def compact_run(simulated, build_once):
    """A finished run of a tiny compact model. Copy it before changing it."""
    from support.training import train_tiny_model

    return build_once(
        "compact/it's run é",
        lambda run: train_tiny_model(open_project(simulated, run.parent / "project"), run),
    )


@pytest.fixture(scope="session")
def tiny_smolvlm(tmp_path_factory, real_nuscenes):
    """A tiny SmolVLM. Its processor needs a download, so it is skipped without real nuScenes data."""
    from support.star import save_tiny_smolvlm

    return save_tiny_smolvlm(tmp_path_factory.mktemp("tiny-smolvlm"))


@pytest.fixture(scope="session")
def tiny_llama(build_once):
    from support.radar4d import save_tiny_language_model

    return build_once("tiny-llama", save_tiny_language_model)


@pytest.fixture(scope="session")
def radar4d_run(simulated_kradar, tiny_llama, build_once):
    """A finished run of a tiny Radar4D-VLM. Copy it before changing it."""
    from support.radar4d import prepare_tiny_radar4d, run_to_completion

    def train_model(run):
        project = open_project(simulated_kradar, run.parent / "project")
        run_to_completion(prepare_tiny_radar4d(project, run, tiny_llama))

    return build_once("radar4d/it's run é", train_model)
