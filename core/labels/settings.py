"""Label settings and filter presets, and their storage in a project.

A project's stored settings apply unless an option or argument overrides them. Every export records the
settings that it used.
"""

import re
from collections.abc import Iterable, Sequence
from configparser import ConfigParser
from configparser import Error as IniError
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType, structs

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.utils.documents import (
    check_existing_format_version,
    check_format_version,
    read_document,
    save_document,
)
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import atomic_write, compute_digest, read_user_file
from dopplerlens.core.utils.names import normalize_name_fields

_PRESET_FORMAT = 1

LABEL_SETTINGS_FILE = "label_settings.json"
_PROJECT_SETTINGS_FORMAT = 1
_RESET_HINT = "Return to the default label settings with `dopplerlens settings DATA --reset`."


class PaperFilter(Struct, frozen=True, tag="paper", forbid_unknown_fields=True):
    """STAR-VLM's rule: drop a return if another one near it in the image is nearer."""

    radius_px: Annotated[float, Meta(ge=0, le=100, title="Pixel radius")] = 30.0
    depth_gap_m: Annotated[float, Meta(ge=0, le=10, title="Depth gap")] = 0.3


class ConsensusFilter(Struct, frozen=True, tag="consensus", forbid_unknown_fields=True):
    """Drop a return that no track confirms, or that lies behind an object that moves differently."""

    sweeps: Annotated[int, Meta(ge=0, le=5, title="Confirming sweeps")] = 2
    half_width_m: Annotated[float, Meta(ge=0.1, le=4, title="Occluder half-width")] = 1.5
    tolerance_mps: Annotated[float, Meta(ge=0.1, le=4, title="Speed tolerance")] = 1.0
    max_dissent: Annotated[float, Meta(ge=0.01, le=0.5, title="Max disagreement")] = 0.03


Filter = PaperFilter | ConsensusFilter


class LabelSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The label source, sensors and filters used for labelling."""

    filter: Filter = ConsensusFilter()
    source: Literal["radar", "boxes"] = "radar"
    cameras: tuple[str, ...] = ()  # empty selects the dataset's first camera, and ("all",) every camera
    radars: tuple[str, ...] = ()  # empty selects the radars that face each camera
    box_occlusion: bool = False
    lidar_occlusion: bool = False
    # K-Radar is labelled from its boxes unless this is set. Unset, it is not encoded, so stored hashes stay.
    unwrap_doppler: bool | UnsetType = UNSET

    def __post_init__(self) -> None:
        normalize_name_fields(self, "cameras", "radars")

    @property
    def occlusion_filters(self) -> list[str]:
        """The enabled additional occlusion filters, as `--also` names them."""
        return ["boxes"] * self.box_occlusion + ["lidar"] * self.lidar_occlusion

    @property
    def uses_masks(self) -> bool:
        """Whether the labels of a segmented image depend on its masks."""
        return isinstance(self.filter, ConsensusFilter) and self.source != "boxes"

    def adapt_to_dataset(self, dataset: Dataset) -> "LabelSettings":
        """Return these settings, with boxes as the source where those are the default or the only one."""
        needs_boxes = not has_doppler(dataset) or (
            _prefers_boxes(dataset) and self.unwrap_doppler is not True
        )
        return structs.replace(self, source="boxes") if needs_boxes and dataset.has_boxes else self

    def select_source(self, source: str, dataset: Dataset) -> "LabelSettings":
        """Return these settings with `source`, radar or boxes, even where `dataset` has another default."""
        unwrap_doppler = True if source == "radar" and _prefers_boxes(dataset) else UNSET
        return structs.replace(self, source=source, unwrap_doppler=unwrap_doppler)

    def needs_tracks(self, dataset: Dataset) -> bool:
        """Return whether the labels depend on tracks, for the filter or to unwrap the Doppler."""
        uses_tracks = isinstance(self.filter, ConsensusFilter) or not dataset.has_unambiguous_doppler
        return uses_tracks and has_doppler(dataset) and self.adapt_to_dataset(dataset).source == "radar"

    def resolve_cameras(self, dataset: Dataset) -> Sequence[str]:
        return select_sensors(self.cameras, dataset.cameras, "camera") or dataset.cameras[:1]

    def resolve_radars(self, dataset: Dataset, camera: str) -> Sequence[str]:
        return select_sensors(self.radars, dataset.radars, "radar") or dataset.get_facing_radars(camera)

    def resolve_sensors(self, dataset: Dataset) -> frozenset[str]:
        """Return every sensor that labelling needs."""
        cameras = self.resolve_cameras(dataset)
        radars = (radar for camera in cameras for radar in self.resolve_radars(dataset, camera))
        tracked_radars = dataset.radars if self.needs_tracks(dataset) else ()
        return frozenset(
            [*cameras, *radars, *tracked_radars, *(dataset.lidars if self.lidar_occlusion else ())]
        )


def has_doppler(dataset: Dataset) -> bool:
    """Return whether `dataset` has a radar that measures Doppler, even if wrapped."""
    return dataset.has_unambiguous_doppler or dataset.doppler_period_mps is not None


def _prefers_boxes(dataset: Dataset) -> bool:
    """Return whether `dataset` is K-Radar, whose short Doppler period leaves many returns unresolved."""
    return not dataset.has_unambiguous_doppler and dataset.format == "kradar" and dataset.has_boxes


PRESETS: dict[str, Filter] = {"default": ConsensusFilter(), "paper": PaperFilter()}


def select_sensors(names: Sequence[str], available: Sequence[str], sensor_type: str) -> Sequence[str]:
    """Return the named sensors in the dataset's order and spelling."""
    if not names:
        return ()
    requested_names = {name.upper() for name in names}
    if unknown_names := requested_names - {"ALL", *map(str.upper, available)}:
        raise UserError(
            f"This dataset has no {sensor_type} {min(unknown_names)}. It has {', '.join(available)}."
        )
    return [name for name in available if requested_names & {"ALL", name.upper()}]


def load_filter(name: str, preset_directory: Path) -> Filter:
    """Return a built-in preset, one saved in `preset_directory`, or the one in a JSON file.

    A preset's name may be followed by overrides, as in `default,sweeps=3,max_dissent=0.05`.
    """
    if name.lower() in PRESETS:
        return PRESETS[name.lower()]
    for path in (preset_directory / f"{name}.json", Path(name)):
        if path.is_file():
            return _read_filter(path)
    preset, *overrides = (part.strip() for part in name.split(","))
    if overrides and all("=" in override for override in overrides):
        return override_filter(load_filter(preset, preset_directory), overrides)
    raise UserError(
        f"There is no filter {name!r}. Choose {', '.join(list_filter_names(preset_directory))} or "
        "a JSON file."
    )


def override_filter(rule: Filter, overrides: Iterable[str]) -> Filter:
    """Return `rule` with each `NAME=VALUE` in `overrides` applied."""
    fields = msgspec.to_builtins(rule) | dict(override.partition("=")[::2] for override in overrides)
    try:
        result: Filter = msgspec.convert(fields, Filter, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{error}. `dopplerlens filters` lists each filter's settings.") from error
    return result


def format_filter(rule: Filter) -> str:
    """Return text that `load_filter` turns into `rule` in any project, whatever presets it has."""
    name, preset = next((name, preset) for name, preset in PRESETS.items() if type(preset) is type(rule))
    fields = structs.asdict(rule).items()
    return ",".join([name, *(f"{key}={value}" for key, value in fields if value != getattr(preset, key))])


def get_filter_name(rule: Filter, preset_directory: Path) -> str:
    """Return the name of the first preset that equals `rule`, or else `format_filter(rule)`."""
    for name in list_filter_names(preset_directory):
        with suppress(UserError):  # a corrupt preset cannot match
            if load_filter(name, preset_directory) == rule:
                return name
    return format_filter(rule)


def describe_settings(settings: LabelSettings, preset_directory: Path) -> str:
    """Return one line that names the filter, and any label source and radars other than the default."""
    filters = ", also ".join(
        [get_filter_name(settings.filter, preset_directory), *settings.occlusion_filters]
    )
    radars = f" Radars: {', '.join(settings.radars)}." if settings.radars else ""
    source = " Label source: boxes, to which no filter applies." if settings.source == "boxes" else ""
    return f"Filter: {filters}.{radars}{source}"


def _read_filter(path: Path) -> Filter:
    try:
        fields = msgspec.json.decode(read_user_file(path), type=dict[str, object])
        check_format_version(
            path, msgspec.convert(fields.pop("format", _PRESET_FORMAT), int, strict=False), _PRESET_FORMAT
        )
        rule: Filter = msgspec.convert(fields, type=Filter, strict=False)  # accepts 3.0 as an int
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f'{path} is not a filter of type "consensus" or "paper": {error}.') from error
    return rule


def save_filter(name: str, rule: Filter, preset_directory: Path) -> None:
    if not re.fullmatch(r"\w[\w -]{0,39}", name) or name.lower() in PRESETS:
        raise UserError(
            f"Name it with up to 40 letters, digits and spaces, other than {' or '.join(PRESETS)}."
        )
    check_existing_format_version(preset_directory / f"{name}.json", _PRESET_FORMAT)
    with atomic_write(preset_directory / f"{name}.json") as temporary_path:
        temporary_path.write_bytes(
            msgspec.json.encode({"format": _PRESET_FORMAT} | msgspec.to_builtins(rule))
        )


def list_filter_names(preset_directory: Path) -> list[str]:
    return [*PRESETS, *sorted(path.stem for path in preset_directory.glob("*.json"))]


class _SettingsFile(Struct):
    format: int
    settings: LabelSettings


class _WindowBookmark(Struct):
    settings: LabelSettings


def read_label_settings(project_directory: Path) -> LabelSettings:
    path = project_directory / LABEL_SETTINGS_FILE
    return (
        read_document(path, _SettingsFile, _PROJECT_SETTINGS_FORMAT, _RESET_HINT).settings
        if path.exists()
        else LabelSettings()
    )


def save_label_settings(project_directory: Path, settings: LabelSettings) -> None:
    """Store `settings` without `cameras`: the camera is chosen per view and per command, like the scenes."""
    settings = structs.replace(settings, cameras=())
    try:
        msgspec.convert(msgspec.to_builtins(settings), LabelSettings)  # constructors do not check the ranges
    except msgspec.ValidationError as error:
        raise UserError(f"Cannot save these label settings: {error}.") from error
    check_existing_format_version(project_directory / LABEL_SETTINGS_FILE, _PROJECT_SETTINGS_FORMAT)
    save_document(project_directory / LABEL_SETTINGS_FILE, _SettingsFile(_PROJECT_SETTINGS_FORMAT, settings))


def migrate_window_settings(project_directory: Path, preferences_path: Path) -> None:
    """Copy the settings that release 88f3be8 stored in the GUI preferences to a project without any."""
    # Absent or damaged preferences hold nothing to migrate, and a read-only project must still open.
    with suppress(OSError, UserError, IniError, ValueError, msgspec.DecodeError):
        if (project_directory / LABEL_SETTINGS_FILE).exists():
            return
        preferences = ConfigParser(interpolation=None, strict=False)
        preferences.read(preferences_path, encoding="utf-8")
        # QSettings quotes and escapes the bookmark's JSON as JSON does a string.
        quoted_json = preferences.get("bookmarks", compute_digest(str(project_directory)))
        bookmark = msgspec.json.decode(msgspec.json.decode(quoted_json, type=str), type=_WindowBookmark)
        save_label_settings(project_directory, bookmark.settings)
