"""The task specifications, from which the metrics, their titles and the failure explorer's tasks derive.

To score a new pixel task, add its columns to the predictions file and one entry to `PIXEL_TASKS`. A vector
is a struct with its own `Columns.error`; the failure explorer reads only scalar tasks.
"""

from math import log, sqrt
from typing import Literal, NamedTuple

from dopplerlens.core.scenes.ontology import (
    CLASSES,
    CORE_FIELDS,
    FIELD_TITLES,
    VELOCITY,
    SceneAnswers,
    format_scene_answer,
)

Kind = Literal["pixel", "scene"]
# In the order in which a report lists them.
Statistic = Literal["accuracy", "balanced_accuracy", "mean_error", "unparsed", "coverage", "interval_width"]

MOTION = "motion"
RADIAL = "radial"
EGO_SPEED = "ego_speed"
VELOCITY_VECTOR = "velocity"
VELOCITY_MAE = "velocity_mae_mps"
MOVER_VELOCITY_MAE = "mover_velocity_mae_mps"
RADIAL_MAE = "radial_mae_mps"
UNPARSED = "unparsed"
CORE = "core_balanced_accuracy"
ALL_TASKS_ACCURACY = "all_balanced_accuracy"
SCENE_AVERAGES = {CORE: CORE_FIELDS, ALL_TASKS_ACCURACY: tuple(CLASSES)}  # the averaged fields, by metric key
RECALL_RADII_M = {"proposal_recall": 1.5, "proposal_recall_4m": 4.0}


class Metric(NamedTuple):
    statistic: Statistic
    key: str  # in `scores.json`
    title: str


class Columns(NamedTuple):
    """SQL expressions on a pixel predictions file. Each is NULL where its value is unknown."""

    truth: str
    prediction: str  # `{target}` is replaced by "ground" or "relative"
    # The second class's probability, the bounds of a 90% interval, or a vector's standard deviation.
    uncertainty: tuple[str, ...] = ()
    static: str | None = None  # the static baseline's prediction, if `Task.static_value` cannot express it
    # The prediction of the baseline that knows the ego motion and assumes that nothing else moves. None uses
    # the static baseline's.
    static_world: str | None = None
    error: str = "abs({prediction} - {truth})"  # of a regression task
    # Whether the truth is in the 90% region. `{0}` and `{1}` are replaced by the entries of `uncertainty`.
    is_covered: str = "{truth} BETWEEN {0} AND {1}"


class Task(NamedTuple):
    """A classification task if it has `classes`, scored by balanced accuracy; else a regression task."""

    name: str
    title: str
    field: str  # the model output that it scores; several tasks may share one
    metrics: tuple[Metric, ...]
    classes: tuple[str, ...] = ()
    unit: str = "m/s"  # of a regression task
    static_value: float | None = 0  # the static baseline's class index or value; None for the mean ego speed
    movers_only: bool = False
    is_optional: bool = False  # if true, it has metrics only where both labels and predictions have values
    skips_absent_classes: bool = False  # if false, balanced accuracy is undefined when a class has no row
    columns: Columns = Columns("NULL", "NULL")  # of a pixel task
    display_order: int = 0  # in the failure explorer; ties keep the order of definition

    @property
    def metric(self) -> str:
        """The name of the primary metric, with its unit."""
        return "balanced accuracy" if self.classes else f"error in {self.unit}"

    @property
    def metric_key(self) -> str:
        """The key of the primary metric."""
        statistic = "balanced_accuracy" if self.classes else "mean_error"
        return next(metric.key for metric in self.metrics if metric.statistic == statistic)

    @property
    def direction(self) -> int:
        """1 if a higher value of the primary metric is better, and -1 if a lower one is."""
        return 1 if self.classes else -1


_RADIAL_ERROR = Metric("mean_error", RADIAL_MAE, "Radial error (m/s)")
_RADIAL_COLUMNS = Columns(
    truth="true_radial_mps",
    prediction="radial_{target}_mps",
    uncertainty=("radial_low_mps", "radial_high_mps"),
    # The two radial velocities differ by the sensor's own motion, the only motion in a static world.
    static_world="coalesce(true_radial_mps - true_radial_ground_mps, 0)",
)
MOVERS = Task(
    name="mover_radial",
    title="Radial, movers",
    field=RADIAL,
    metrics=(
        Metric("mean_error", "mover_radial_mae_mps", "Radial error, movers (m/s)"),
        Metric("coverage", "mover_radial_coverage", "90% interval covers, movers"),
    ),
    movers_only=True,
    columns=_RADIAL_COLUMNS,
    display_order=-2,
)
_RADIUS_FOR_90_PERCENT = sqrt(-2 * log(1 - 0.9))  # in standard deviations of a circular 2D Gaussian
_VECTOR_SQL = "if({0}_x_mps + {0}_y_mps IS NULL, NULL, struct_pack(x := {0}_x_mps, y := {0}_y_mps))"
_DISTANCE_SQL = "sqrt((({prediction}).x - ({truth}).x) ** 2 + (({prediction}).y - ({truth}).y) ** 2)"
_VELOCITY_COLUMNS = Columns(
    truth=_VECTOR_SQL.format("true_velocity"),
    prediction=_VECTOR_SQL.format("velocity"),
    uncertainty=("velocity_std_mps",),
    static="struct_pack(x := 0e0, y := 0e0)",
    error=_DISTANCE_SQL,
    is_covered=f"{_DISTANCE_SQL} <= {_RADIUS_FOR_90_PERCENT} * {{0}}",
)
PIXEL_TASKS = (
    Task(
        name=MOTION,
        title="Motion",
        field=MOTION,
        metrics=(
            Metric("accuracy", "accuracy", "Accuracy"),
            Metric("balanced_accuracy", "balanced_accuracy", "Balanced accuracy"),
        ),
        classes=("stationary", "moving"),
        columns=Columns(truth="true_motion", prediction="motion", uncertainty=("moving_probability",)),
    ),
    Task(
        name=RADIAL,
        title="Radial",
        field=RADIAL,
        metrics=(
            _RADIAL_ERROR,
            Metric("coverage", "radial_coverage", "90% interval covers, radial"),
            Metric("interval_width", "radial_width_mps", "90% interval width, radial (m/s)"),
        ),
        columns=_RADIAL_COLUMNS,
        display_order=-1,
    ),
    MOVERS,
    Task(
        name=VELOCITY_VECTOR,
        title="Velocity vector",
        field=VELOCITY_VECTOR,
        metrics=(
            Metric("mean_error", VELOCITY_MAE, "Vector error (m/s)"),
            Metric("unparsed", "velocity_unparsed", "Unparsed fraction, vector"),
            Metric("coverage", "velocity_coverage", "90% circle covers, vector"),
        ),
        is_optional=True,
        columns=_VELOCITY_COLUMNS,
    ),
    Task(
        name="mover_velocity",
        title="Velocity vector, movers",
        field=VELOCITY_VECTOR,
        metrics=(
            Metric("mean_error", MOVER_VELOCITY_MAE, "Vector error, movers (m/s)"),
            Metric("unparsed", "mover_velocity_unparsed", "Unparsed fraction, vector, movers"),
            Metric("coverage", "mover_velocity_coverage", "90% circle covers, vector, movers"),
        ),
        movers_only=True,
        is_optional=True,
        columns=_VELOCITY_COLUMNS,
    ),
    Task(
        name=EGO_SPEED,
        title="Ego speed",
        field=EGO_SPEED,
        metrics=(
            Metric("mean_error", "ego_speed_mae_mps", "Ego-speed error (m/s)"),
            Metric("coverage", "ego_speed_coverage", "90% interval covers, ego speed"),
            Metric("interval_width", "ego_speed_width_mps", "90% interval width, ego speed (m/s)"),
        ),
        static_value=None,
        columns=Columns(
            truth="true_ego_speed_mps",
            prediction="ego_speed_mps",
            uncertainty=("ego_low_mps", "ego_high_mps"),
            static_world="true_ego_speed_mps",
        ),
    ),
)
REQUIRED_PIXEL_FIELDS = tuple(dict.fromkeys(task.field for task in PIXEL_TASKS if not task.is_optional))


def _build_scene_task(field: str) -> Task:
    """Return the task for one field of the scene ontology."""
    if field == VELOCITY:
        return Task(field, FIELD_TITLES[field], field, (_RADIAL_ERROR,))
    # Indented, since a table lists these under the core balanced accuracy.
    metric_title = f"  {field.replace('_', ' ')}{' (not core)' * (field not in CORE_FIELDS)}"
    return Task(
        name=field,
        title=FIELD_TITLES[field],
        field=field,
        metrics=(Metric("balanced_accuracy", f"{field}_balanced_accuracy", metric_title),),
        classes=CLASSES[field],
        static_value=CLASSES[field].index(format_scene_answer(field, SceneAnswers().to_dict()[field])),
        skips_absent_classes=True,
    )


SCENE_TASKS = {field: _build_scene_task(field) for field in FIELD_TITLES}
TASKS: dict[Kind, tuple[Task, ...]] = {  # in the failure explorer's order
    "pixel": tuple(sorted(PIXEL_TASKS, key=lambda task: task.display_order)),
    "scene": tuple(SCENE_TASKS.values()),
}
METRIC_TEXTS = {
    **{metric.key: metric.title for tasks in TASKS.values() for task in tasks for metric in task.metrics},
    UNPARSED: "Unparsed fraction",
    CORE: "Core balanced accuracy",
    ALL_TASKS_ACCURACY: "All six tasks",
    **{key: f"Recall within {radius_m:g} m" for key, radius_m in RECALL_RADII_M.items()},
}
