"""Select the file groups to read for each sequence, and derive its conditions and split."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from dopplerlens.core.datasets.kradar.discovery import (
    DOPPLER_CUBE,
    RADAR_PRODUCTS,
    REAL_PROVENANCE,
    FileGroup,
    Provenance,
    hash_file_stats,
)
from dopplerlens.core.datasets.kradar.index import (
    LabelIndex,
    Table,
    compute_dejittered_times_us,
    ensure_index,
    select_newest_labels,
)
from dopplerlens.core.datasets.kradar.radar_files import has_doppler
from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.utils.arrays import Ints
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import read_user_file
from dopplerlens.core.utils.progress import Progress

RADAR = "radar"

_WEATHER = {
    "normal": ("clear",),
    "lightsnow": ("snow", "light snow"),
    "heavysnow": ("snow", "heavy snow"),
    **{name: (name,) for name in ("overcast", "rain", "sleet", "fog")},
}
# The revised labels come without description.txt.
_PUBLISHED_DESCRIPTIONS = {
    "urban,night,normal": (1, 6),
    "highway,night,normal": (2, 3, 4),
    "urban,day,normal": (5, 14, 15, 18, 20),
    "alleyway,night,normal": (7,),
    "university,night,normal": (8,),
    "highway,day,normal": (9, 10, 11, 12),
    "highway,day,overcast": (13,),
    "university,day,normal": (16, 17),
    "alleyway,day,normal": (19,),
    "alleyway,night,rain": (21,),
    "urban,night,overcast": (22,),
    "urban,night,rain": (23, 24, 25),
    "countryside,day,rain": (26, 32, 33),
    "countryside,day,sleet": (27, 31),
    "mountain,day,sleet": (28, 29),
    "parkinglots,day,sleet": (30,),
    "countryside,night,rain": (34,),
    "parkinglots,night,sleet": (35, 36),
    "countryside,night,sleet": (37,),
    "mountain,day,fog": (38, 39, 40, 41),
    "urban,day,lightsnow": (42, 43),
    "shoulder,day,fog": (44, 45),
    "highway,night,heavysnow": (46, 47),
    "highway,night,lightsnow": (48, 49),
    "highway,night,sleet": (50, 51, 52),
    "highway,day,sleet": (53,),
    "urban,day,heavysnow": (54, 55, 56, 57, 58),
}


class Recording(Struct, frozen=True):
    """A sequence that has labels, which define its frames."""

    number: int
    labels: LabelIndex
    file_groups: dict[str, FileGroup]  # by kind, with the chosen product as `radar`
    has_doppler: bool
    simulated: bool

    def get_clock_us(self, frames: Table) -> Ints:
        """Return the frame times for velocity estimation. Simulated timestamps have no jitter."""
        return frames["timestamp_us"] if self.simulated else compute_dejittered_times_us(frames)

    def hash_files(self, file_kinds: Iterable[str]) -> list[tuple[str, int]]:
        """Return a (kind, hash) pair for each available file group in `file_kinds`."""
        return [
            (kind, hash_file_stats(self.file_groups[kind].path))
            for kind in file_kinds
            if kind in self.file_groups
        ]


def index_recordings(
    file_groups: Iterable[FileGroup], cache_directory: Path, progress: Progress, *, simulated: bool = False
) -> list[Recording]:
    groups_by_sequence = defaultdict[int, dict[str, list[FileGroup]]](lambda: defaultdict(list))
    for file_group in file_groups:
        groups_by_sequence[file_group.sequence][file_group.kind].append(file_group)
    labelled_numbers = sorted(
        number for number, groups_by_kind in groups_by_sequence.items() if "labels" in groups_by_kind
    )
    recordings = []
    for index, number in enumerate(labelled_numbers):
        progress("Indexing", index / len(labelled_numbers))
        groups_by_kind = groups_by_sequence[number]
        labels = ensure_index(select_newest_labels(groups_by_kind.pop("labels")), cache_directory)
        selected_groups = {kind: _select_best_copy(copies) for kind, copies in groups_by_kind.items()}
        products = [selected_groups.pop(kind) for kind in RADAR_PRODUCTS if kind in selected_groups]
        doppler_products = [
            file_group
            for file_group in products
            if has_doppler(file_group, selected_groups.get(DOPPLER_CUBE))
        ]
        if products:
            selected_groups[RADAR] = _select_first_complete([*doppler_products, *products])
        recordings.append(
            Recording(
                number, labels, selected_groups, selected_groups.get(RADAR) in doppler_products, simulated
            )
        )
    return recordings


def _select_best_copy(copies: list[FileGroup]) -> FileGroup:
    if copies[0].kind == "calibration":  # the repository also keeps an older one
        return max(copies, key=lambda file_group: "calib_seq_v2" in str(file_group.path))
    if copies[0].kind in RADAR_PRODUCTS:  # pc1p before pc10p, and rtnh_wider_1p_1 before rtnh_wider_01p_1
        copies = sorted(copies, key=lambda file_group: len(file_group.path.parent.name))
    return _select_first_complete(copies) if copies[0].suffix else copies[0]


def _select_first_complete(file_groups: list[FileGroup]) -> FileGroup:
    """Return the first file group that has at least half as many files as the largest."""
    if len(set(file_groups)) == 1:
        return file_groups[0]
    counts = [len(file_group.list_file_names()) for file_group in file_groups]
    return next(
        file_group for file_group, count in zip(file_groups, counts, strict=True) if 2 * count >= max(counts)
    )


def describe_scenes(recordings: list[Recording], provenance: Provenance) -> list[Scene]:
    """Return the scenes, with an empty split where there is no official one."""
    scenes = []
    for recording in recordings:
        number = recording.number
        published = _get_published_description(number) if provenance == REAL_PROVENANCE else ",,"
        road, time_of_day, weather = tags = _read_tags(
            recording.file_groups.get("description")
        ) or published.split(",")
        scene = Scene(
            id=f"{provenance.fingerprint}-{number}",
            name=str(number),
            description=", ".join(filter(None, tags)),
            conditions=_get_conditions(time_of_day, weather),
            split=_get_radar4d_split(number) if provenance.real_tracks else "",
            frame_count=recording.labels.summary.frame_count,
            road=road,
        )
        scenes.append(scene)
    return scenes


def _get_published_description(sequence: int) -> str:
    return next((text for text, sequences in _PUBLISHED_DESCRIPTIONS.items() if sequence in sequences), ",,")


def check_description(description: FileGroup | None) -> str | None:
    """Return a warning if the description file exists but is invalid, or else None."""
    if description is None or _read_tags(description):
        return None
    return (
        f"{description.path} cannot be used, so the conditions are the published ones, if any. "
        f"Write one line like urban,night,fog, with day or night and one of {', '.join(_WEATHER)}."
    )


def _read_tags(description: FileGroup | None) -> list[str] | None:
    """Return road, time of day and weather."""
    with suppress(UserError, ValueError):
        text = read_user_file(description.path) if description else ""
        _, time_of_day, weather = tags = [tag.strip() for tag in text.lower().split(",")]
        if time_of_day in ("day", "night") and weather.replace(" ", "") in _WEATHER:
            return tags
    return None


def _get_conditions(time_of_day: str, weather: str) -> tuple[str, ...]:
    return _WEATHER.get(weather.replace(" ", ""), ()) + ("night",) * (time_of_day == "night")


def _get_radar4d_split(sequence: int) -> str:
    """Return the split by sequence. K-Radar's split divides every sequence, which leaks into test."""
    return "train" if sequence <= 40 else "val" if sequence <= 48 else "test"
