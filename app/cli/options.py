"""The options and option groups that several commands share."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from dopplerlens.core.utils.errors import UserError

if TYPE_CHECKING:
    from dopplerlens.core.jobs.records import LaunchConfig
    from dopplerlens.core.labels.settings import LabelSettings
    from dopplerlens.core.project import Project
    from dopplerlens.training.starting import Training

Command = Callable[..., None]

Data = Annotated[Path, Argument(help="The dataset directory, one v1.0-* directory in it, or a bag.")]
ProjectDirectory = Annotated[Path | None, Option("--project", help="The project directory.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
FRAME_HELP = "The dataset's own id: a sample token, or such as 46/00105."
Frame = Annotated[str, Option("--frame", help=FRAME_HELP)]
PIXEL_HELP = "In the source image, from its top left."
Pixel = Annotated[tuple[float, float], Option(metavar="U V", help=PIXEL_HELP)]
FilterName = Annotated[
    str | None,
    Option("--filter", help="default, paper, a saved preset or a JSON file. By default the project's."),
]
Source = Annotated[
    Literal["radar", "boxes"] | None,
    Option(case_sensitive=False, help="The label source. By default the project's."),
]
Target = Annotated[
    Literal["ground", "relative"], Option(case_sensitive=False, help="Which radial velocity to ask for.")
]
Camera = Annotated[str | None, Option("--camera", help="By default the front camera.")]
Cameras = Annotated[
    list[str] | None, Option("--camera", help="Repeat for several, or say all. By default the front.")
]
Radars = Annotated[
    list[str] | None,
    Option("--radar", help="Repeat for several, or say all or facing. By default the project's."),
]
Scenes = Annotated[
    list[str] | None, Option("--scene", help="A scene name, split or condition. Repeat for several.")
]
OcclusionFilters = Annotated[
    list[str] | None,
    Option("--also", help="A further occlusion filter: boxes, lidar or none. By default the project's."),
]
View = Annotated[
    Literal["radar", "boxes", "direct", "language"] | None,
    Option(case_sensitive=False, help="A pixel model's label source, or a scene model's path."),
]
Reviewer = Annotated[str | None, Option(help="The name on your verdicts. By default your login name.")]
NewRunDirectory = Annotated[Path | None, Option(help="A new run directory. By default one in the project.")]
Background = Annotated[bool, Option("--background", help="Detach the job and return at once.")]
Device = Annotated[
    Literal["auto", "cpu", "cuda", "mps"] | None,
    Option("--device", case_sensitive=False, help="By default a GPU if there is one."),
]
ScoredSplit = Annotated[
    list[str] | None,
    Option(help="all, or a split, scene name or condition. Repeat for several. By default val."),
]
ModelTarget = Annotated[
    Literal["ground", "relative"] | None,
    Option(case_sensitive=False, help="Which radial velocity. By default the model's own, or ground."),
]
MaxQuestions = Annotated[int | None, Option(help="Ask a seeded sample of this many.")]
TrainedOn = Annotated[
    list[str] | None,
    Option(help="A scene, split or condition that a model from elsewhere trained on, or none."),
]


_SPLIT_HELP = "A scene, split or condition to {}. Repeat for several."
_RECIPE_HELP = (
    "default, a TOML file or a preset. compact: quick, large. star: cpu, lora, paper. "
    "radar4d: cpu, gpu, paper."
)
# For `expand_option_groups(omit=...)`: only train and segment use several processes.
DISTRIBUTED_FIELDS = ("processes", "nodes")


class OptionGroup:
    """A dataclass whose fields are options. See `expand_option_groups`."""


def expand_option_groups(*, omit: Collection[str] = ()) -> Callable[[Command], Command]:
    """Expand each `OptionGroup` parameter of a command into one Typer option per field.

    Fields named in `omit` get no option, and keep their defaults.
    """

    def wrap_command(command: Command) -> Command:
        parameters: list[inspect.Parameter] = []
        groups: list[tuple[inspect.Parameter, list[str]]] = []
        for parameter in inspect.signature(command, eval_str=True).parameters.values():
            if isinstance(parameter.annotation, type) and issubclass(parameter.annotation, OptionGroup):
                fields = inspect.signature(parameter.annotation).parameters
                names = [name for name in fields if name not in omit]
                groups.append((parameter, names))
                parameters += [fields[name] for name in names]
            else:
                parameters.append(parameter)

        @wraps(command)
        def call_with_groups(**values: object) -> None:
            for group, names in groups:
                values[group.name] = group.annotation(**{name: values.pop(name) for name in names})
            command(**values)

        keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
        call_with_groups.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
        call_with_groups.__annotations__ = {parameter.name: parameter.annotation for parameter in keywords}
        return call_with_groups

    return wrap_command


@dataclass(frozen=True)
class LabelOptions(OptionGroup):
    filter_name: FilterName = None
    source: Source = None
    cameras: Cameras = None
    radars: Radars = None
    also: OcclusionFilters = None

    @property
    def is_empty(self) -> bool:
        return not any(vars(self).values())

    def to_settings(self, project: Project, source: Source = None, *, inherit: bool = True) -> LabelSettings:
        """Return the project's label settings, overridden by each option that was given and by `source`.

        `inherit=False` starts from the built-in defaults instead. It is for cases that ignore the project's
        settings and reject explicit options: a saved set, scene questions and scene models.
        """
        from msgspec import structs

        from dopplerlens.core.labels.settings import LabelSettings, load_filter

        overrides: dict[str, object] = {"cameras": tuple(self.cameras or ())}
        if self.filter_name is not None:
            overrides["filter"] = load_filter(self.filter_name, project.filters)
        if source:
            overrides["source"] = source
        elif self.source:
            selected = LabelSettings().select_source(self.source, project.dataset)
            overrides |= {"source": self.source, "unwrap_doppler": selected.unwrap_doppler}
        if self.radars:
            is_facing = [name.lower() for name in self.radars] == ["facing"]
            overrides["radars"] = () if is_facing else tuple(self.radars)
        if self.also:
            names = {name.lower() for name in self.also}
            if not (names <= {"boxes", "lidar"} or names == {"none"}):
                raise UserError("--also takes boxes or lidar, or none alone.")
            overrides |= {"box_occlusion": "boxes" in names, "lidar_occlusion": "lidar" in names}
        return structs.replace(project.label_settings if inherit else LabelSettings(), **overrides)


@dataclass(frozen=True)
class TrainingOptions(OptionGroup):
    recipe: Annotated[str, Option(help=_RECIPE_HELP)] = "default"
    changes: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="Change a recipe setting. Repeat for several."),
    ] = None
    max_steps: Annotated[int | None, Option(min=1, help="Overrides the recipe's steps.")] = None
    seed: Annotated[int | None, Option(min=0, help="Overrides the recipe's seed.")] = None
    train_on: Annotated[list[str] | None, Option("--train", help=_SPLIT_HELP.format("train on"))] = None
    val: Annotated[list[str] | None, Option(help=_SPLIT_HELP.format("hold out"))] = None

    def to_training(
        self, model: str, fold: tuple[int, int] | None = None, within_scene: int | None = None
    ) -> Training:
        from dopplerlens.core.snapshots.splits import Split
        from dopplerlens.training.starting import Training

        split = Split(tuple(self.train_on or ()), tuple(self.val or ()), fold, within_scene)
        return Training(
            model, self.recipe, self.max_steps, self.seed, split, changes=tuple(self.changes or ())
        )


@dataclass(frozen=True)
class LaunchOptions(OptionGroup):
    device: Device = None
    processes: Annotated[
        int | None, Option(min=1, help="On each node. By default one per Slurm GPU, or 1.")
    ] = None
    slurm: Annotated[
        bool | None, Option("--slurm/--no-slurm", help="Submit to Slurm. Any Slurm option implies it.")
    ] = None
    partition: Annotated[str | None, Option(help="Slurm: the partition.")] = None
    nodes: Annotated[int | None, Option(min=1, help="Slurm: how many nodes. By default 1.")] = None
    minutes: Annotated[int | None, Option(min=1, help="Slurm: the time limit. By default 240.")] = None
    gpus: Annotated[int | None, Option(min=0, help="Slurm: GPUs on each node. By default none.")] = None
    cpus: Annotated[int | None, Option(min=1, help="Slurm: CPUs on each node.")] = None
    account: Annotated[str | None, Option(help="Slurm: the account to charge.")] = None
    sbatch: Annotated[
        list[str] | None, Option(help="Slurm: another option, such as mem=32G. Repeat for several.")
    ] = None

    def to_launch_config(
        self, saved: LaunchConfig | None = None, *, is_training: bool = False
    ) -> LaunchConfig:
        """Return `saved`, or the default launch, overridden by each option that was given.

        With `--gpus`, a training gets one process per GPU, unless another count was given or saved.
        """
        from msgspec.structs import replace

        from dopplerlens.core.jobs.records import LaunchConfig, SlurmConfig, parse_sbatch_options

        saved = saved or LaunchConfig()
        options = {name: getattr(self, name, None) for name in SlurmConfig.__struct_fields__}
        options["extra"] = parse_sbatch_options(self.sbatch) if self.sbatch else None
        overrides = {name: value for name, value in options.items() if value is not None}
        if self.slurm is False and overrides:
            raise UserError("--no-slurm was given with an option for Slurm. Leave one of them out.")
        use_slurm = bool(overrides or saved.slurm) if self.slurm is None else self.slurm
        slurm_config = replace(saved.slurm or SlurmConfig(), **overrides) if use_slurm else None
        device = self.device or saved.device
        processes = saved.processes
        if is_training and self.gpus is not None and processes in (1, saved.slurm and saved.slurm.gpus):
            processes = max(self.gpus, 1)
        return LaunchConfig(device, self.processes or processes, slurm_config)
