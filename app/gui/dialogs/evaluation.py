"""Dialogs that start an evaluation or a weather stress test."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import structs
from PySide6.QtWidgets import QComboBox, QFileDialog, QLineEdit, QPushButton, QSpinBox, QWidget

from dopplerlens.app.gui.dialogs.job_dialog import JobDialog
from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.widgets import ModelField, create_label, create_row, list_scene_groups, parse_names
from dopplerlens.core.evaluation.model_card import find_card
from dopplerlens.core.evaluation.requests import Request
from dopplerlens.core.jobs.records import LaunchConfig
from dopplerlens.core.project import Project
from dopplerlens.core.snapshots.radar_snapshot import WINDOWS
from dopplerlens.core.stress.report import WEATHERS, Weather
from dopplerlens.core.stress.requests import DEFAULT_MAX_FRAMES, SLOW_MODEL_QUESTIONS, StressRequest
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import expand_user_path
from dopplerlens.core.utils.progress import Progress
from dopplerlens.core.utils.sheets import SHEET_PATTERNS
from dopplerlens.training.evaluating import prepare_evaluation
from dopplerlens.training.stressing import prepare_stress

_PIXEL_DESCRIPTION = (
    "Uses the window's filter and camera, with your verdicts applied. Scenes that the model trained on are "
    "left out, and every score comes with its trivial baselines."
)
_SCENE_DESCRIPTION = (
    "Asks the scene questions of every window, with your verdicts applied. Scenes that the model trained on "
    "are left out, and every metric comes with the rule-based and chance baselines."
)
_PREDICTIONS_FILE_DESCRIPTION = (
    "Pixel answers need the column id, and are scored with the window's filter and camera. Scene answers "
    "need the column frame. Your verdicts apply, and a question without a row counts as wrong."
)
_PIXEL_LIMIT_TOOLTIP = "A seeded sample, the same for every model. A language model takes seconds for each."
_SCENE_LIMIT_TOOLTIP = "How many windows the slow language path answers. The direct path answers them all."

_WEATHERS: dict[str, tuple[Weather, ...]] = {"fog and snow": WEATHERS, "fog": ("fog",), "snow": ("snow",)}
_STRESS_DESCRIPTION = (
    "Renders simulated weather at four severities, and evaluates the same questions at each. "
    "Uses the window's filter and camera, with your verdicts applied. Your dataset stays as it is."
)


class InferenceJobDialog[RequestType: (Request, StressRequest)](JobDialog):
    """The base of dialogs whose job runs a model on a dataset's questions.

    A subclass sets `title`, `model_hint` and `default_scenes_text`, and implements `add_rows`,
    `build_job_request` and `prepare_run_directory`.
    """

    title: str
    model_hint: str
    default_scenes_text: str
    request: RequestType  # captured when Start is clicked

    def __init__(
        self,
        parent: QWidget,
        session: Session,
        options: Options,
        frames: Frames,
        project: Project,
        model: str,
        on_launched: Callable[[Path], None],
    ) -> None:
        super().__init__(parent, session, self.title, on_launched)
        self.project = project
        self.target = options.target
        self.settings = structs.replace(frames.camera_settings, source="radar")
        self.model = ModelField(model, self.model_hint, project.folder / "runs")
        self.scenes = QComboBox()
        self.max_questions_spin = QSpinBox(maximum=10**8, singleStep=100)
        self.scenes.addItems([self.default_scenes_text, "all", *list_scene_groups(project.dataset.scenes)])
        self.form.addRow("Model", self.model.create_browse_row())
        self.add_rows()
        self.launch_form.disable_multiprocessing()
        self.model.setFocus()

    def add_rows(self) -> None:
        raise NotImplementedError

    def build_job_request(self) -> RequestType:
        raise NotImplementedError

    @property
    def split(self) -> tuple[str, ...]:
        return (self.scenes.currentText(),) if self.scenes.currentIndex() else ()

    def build_cli_arguments(self) -> list[str]:
        return self.build_job_request().build_arguments(self.project)

    def capture_inputs(self) -> None:
        self.request = self.build_job_request()


class EvaluateDialog(InferenceJobDialog[Request]):
    title = "Evaluate model"
    default_scenes_text = "held out"
    model_hint = "A run directory, a Hugging Face model ID, or radar"

    def add_rows(self) -> None:
        self.predictions = QLineEdit(
            placeholderText="Optional: a table of external pixel or scene predictions"
        )
        self.trained_on = QLineEdit(placeholderText="For an external model: train, scene names, or none")
        self.trained_on.setToolTip(
            "Comma-separated scenes, splits or conditions. A run directory records its own."
        )
        file_button = QPushButton("File…", autoDefault=False)
        self.scenes.setToolTip("Held out: the val split, or the frames that a within-scene split kept back")
        self.max_questions_label = create_label(wrap=False)
        self.description_label = create_label(role="muted")
        self.form.addRow("Predictions", create_row(self.predictions, file_button))
        self.form.addRow("Trained on", self.trained_on)
        self.form.addRow("Scenes", self.scenes)
        self.form.addRow(self.max_questions_label, self.max_questions_spin)
        self.form.addRow(self.description_label)
        file_button.clicked.connect(self._choose_file)

    def prepare_run_directory(self, launch: LaunchConfig, progress: Progress) -> Path:
        return prepare_evaluation(self.project, self.request, launch=launch, progress=progress)

    def show_command(self) -> None:
        is_scene_model = self._is_scene_model
        self.form.setRowVisible(self.trained_on, not is_scene_model)
        self.max_questions_label.setText("Language windows" if is_scene_model else "Max questions")
        self.max_questions_spin.setSpecialValueText("as in its recipe" if is_scene_model else "all")
        self.max_questions_spin.setToolTip(_SCENE_LIMIT_TOOLTIP if is_scene_model else _PIXEL_LIMIT_TOOLTIP)
        self.description_label.setText(
            _SCENE_DESCRIPTION
            if is_scene_model
            else _PREDICTIONS_FILE_DESCRIPTION
            if self.predictions.text().strip()
            else _PIXEL_DESCRIPTION
        )
        super().show_command()

    @property
    def _is_scene_model(self) -> bool:
        """Whether the model is a scene model. A run without a model card is detected by its windows."""
        with suppress(UserError, OSError):  # a corrupt run is reported on Start
            if (model := self.model.text().strip()) and not self.predictions.text().strip():
                card = find_card(model)
                return card.is_scene_model if card else (expand_user_path(model) / WINDOWS).is_dir()
        return False

    def build_job_request(self) -> Request:
        model = self.model.get_model_name()
        if self._is_scene_model:
            return Request(model, self.split, max_questions=self.max_questions_spin.value() or None)
        return Request(
            model,
            self.split,
            self.settings,
            None if self.target == "ground" or find_card(model) else self.target,
            self.max_questions_spin.value() or None,
            self.predictions.text().strip() or None,
            parse_names(self.trained_on),
        )

    def _choose_file(self) -> None:
        selected_path, _ = QFileDialog.getOpenFileName(
            self, "Predictions", "", f"Tables ({SHEET_PATTERNS} *.parquet)"
        )
        if selected_path:
            self.predictions.setText(selected_path)
            if not self.model.isModified():  # the prefilled model did not produce these predictions
                self.model.setText(Path(selected_path).stem)


class StressDialog(InferenceJobDialog[StressRequest]):
    title = "Weather stress test"
    default_scenes_text = "clear and held out"
    model_hint = "A camera model: a run directory or a Hugging Face model ID"

    def add_rows(self) -> None:
        self.weather = QComboBox()
        self.weather.addItems(list(_WEATHERS))
        self.scenes.addItems([scene.name for scene in self.project.dataset.scenes])
        self.scenes.setToolTip("Scenes that the model trained on are always left out")
        self.frames = QSpinBox(minimum=1, maximum=10**6, singleStep=10, value=DEFAULT_MAX_FRAMES)
        self.frames.setToolTip("A seeded sample, spread evenly over the scenes")
        self.max_questions_spin.setSpecialValueText(f"all, or {SLOW_MODEL_QUESTIONS} for a language model")
        self.form.addRow("Weather", self.weather)
        self.form.addRow("Scenes", self.scenes)
        self.form.addRow("Max frames", self.frames)
        self.form.addRow("Max questions", self.max_questions_spin)
        self.form.addRow(create_label(_STRESS_DESCRIPTION, "muted"))

    def build_job_request(self) -> StressRequest:
        weathers = _WEATHERS[self.weather.currentText()]
        max_questions = self.max_questions_spin.value() or None
        return StressRequest(
            self.model.get_model_name(),
            weathers,
            self.split,
            self.settings,
            max_questions,
            self.frames.value(),
        )

    def prepare_run_directory(self, launch: LaunchConfig, progress: Progress) -> Path:
        return prepare_stress(self.project, self.request, launch=launch, progress=progress)
