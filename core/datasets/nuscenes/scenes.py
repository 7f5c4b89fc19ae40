"""nuScenes' scene table, with conditions and official splits."""

import re
from collections.abc import Container
from pathlib import Path

from msgspec import Struct

from dopplerlens.core.datasets.nuscenes.index import create_table_error, read_table
from dopplerlens.core.datasets.records import Scene

# Inclusive ranges of scene numbers. A test compares them with the devkit's.
_MINI_SPLITS = {"train": "61 553 655 757 796 1077 1094 1100", "val": "103 916"}
_FULL_SPLITS = {
    "train": """
        1-2 4-11 19-34 41-76 120-135 138-139 149-152 154-155 157-168 170-185 187-188 190-196 199-200 202-204
        206-214 218-220 222 224-264 283-306 315-318 321 323-324 328 347-386 388-403 405-408 410-459 461-465
        467-469 471-472 474-480 499-502 504-515 517-518 525-539 541-546 566 568 570-578 580 582-600 639-679
        681 683-689 695-698 700-701 703-719 726-728 730-731 733-741 744 746-747 749-752 757-765 767-769
        786-787 789-792 803-806 808-813 815-817 819-822 847-856 858 860-866 868-873 875-878 880 882-903 945
        947 949 952-953 955-961 975-984 988-992 994-1025 1044-1058 1074-1102 1104-1110
    """,
    "val": """
        3 12-18 35-36 38-39 92-110 221 268-278 329-332 344-346 519-524 552-565 625-627 629-630 632-638
        770-771 775 777-778 780-784 794-800 802 904-917 919-931 962-963 966-969 971-972 1059-1073
    """,
    "test": """
        77-91 111-119 140 142-148 265-266 279-282 307-314 333-343 481-498 547-551 601-604 606-624 827-831
        833-842 844-846 932-933 935-943 1026-1043
    """,
}

# "After rain" describes a wet road, not rain. Word boundaries keep "terrain" and "train" out.
_CONDITIONS = {
    "night": r"\bnight\b",
    "rain": r"(?<!after )\brain(y|ing)?\b",
    "fog": r"\bfog(gy)?\b",
    "snow": r"\bsnow(y|ing)?\b",
}


def get_official_splits(version: str) -> dict[str, str]:
    """Return the split of each scene name for a `version` such as `v1.0-mini` or `v1.0-trainval`."""
    return {
        f"scene-{number:04d}": split
        for split, ranges in (_MINI_SPLITS if "mini" in version else _FULL_SPLITS).items()
        for bounds in (text.split("-") for text in ranges.split())
        for number in range(int(bounds[0]), int(bounds[-1]) + 1)
    }


class SceneRow(Struct):
    token: str
    name: str
    description: str = ""


def read_scene_rows(table_directory: Path) -> list[SceneRow]:
    rows = read_table(table_directory, "scene", SceneRow)
    if not rows:
        raise create_table_error(table_directory / "scene.json", "lists no scenes")
    if len({row.name for row in rows}) < len(rows) or len({row.token for row in rows}) < len(rows):
        raise create_table_error(table_directory / "scene.json", "gives two scenes the same name or token")
    return rows


class _SampleRow(Struct):
    token: str
    scene_token: str


def find_scene_tokens(table_directory: Path, sample_tokens: Container[str]) -> set[str]:
    """Return the tokens of the scenes that have one of `sample_tokens`."""
    return {
        row.scene_token
        for row in read_table(table_directory, "sample", _SampleRow)
        if row.token in sample_tokens
    }


def describe_scenes(version: str, rows: list[SceneRow], frame_counts: dict[str, int]) -> list[Scene]:
    official_splits = get_official_splits(version)
    return [
        Scene(
            id=row.token,
            name=row.name,
            description=row.description,
            conditions=parse_conditions(row.description),
            split=official_splits.get(row.name, ""),
            frame_count=frame_counts[row.token],
        )
        for row in rows
    ]


def parse_conditions(description: str) -> tuple[str, ...]:
    conditions = tuple(
        name for name, pattern in _CONDITIONS.items() if re.search(pattern, description.lower())
    )
    return conditions or ("clear",)
