"""Load, validate and save training recipes. Imports no torch, so an invalid recipe fails quickly."""

import json
import os
import re
import tomllib
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

import msgspec
from msgspec import structs

from dopplerlens.core.jobs.queue import get_gpu_memory_gib
from dopplerlens.core.jobs.records import LaunchConfig
from dopplerlens.core.utils.documents import check_format_version
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import atomic_write, expand_user_path, read_user_file
from dopplerlens.training.model_kind import LoopRecipe
from dopplerlens.training.registry import get_model_kind

RECIPE_FILENAME = "recipe.toml"
_FORMAT = 1
_LOCAL_LAUNCH = LaunchConfig()


def list_presets(model: str) -> list[str]:
    return [
        "default",
        *sorted({preset.stem for preset in _get_preset_directory(model).glob("*.toml")} - {"default"}),
    ]


def resolve_preset(model: str, name: str, launch: LaunchConfig) -> str:
    """Resolve `default` to the preset that suits the hardware, if the kind has a `gpu_preset`.

    Any other `name` is returned unchanged.
    """
    if name.lower() != "default" or not (gpu_preset := get_model_kind(model).gpu_preset):
        return name
    preset, min_memory_gib = gpu_preset
    if launch.slurm:  # its nodes' GPUs cannot be queried from here
        return preset if launch.slurm.gpus else "cpu"
    memory_gib = get_gpu_memory_gib() if launch.device in ("auto", "cuda") else None
    return preset if memory_gib is not None and memory_gib >= min_memory_gib else "cpu"


def read_preset_description(model: str, name: str) -> str:
    """Return the comment on a preset's first line, or an empty string if `name` is not a preset."""
    if (
        name not in list_presets(model)
        or not (path := _get_preset_directory(model) / f"{name}.toml").is_file()
    ):
        return ""
    return read_user_file(path).partition("\n")[0].removeprefix("# ")


def load_recipe(
    model: str, name: str = "default", overrides: Iterable[str] = (), launch: LaunchConfig = _LOCAL_LAUNCH
) -> LoopRecipe:
    """Return the recipe of the preset or TOML file `name`, with `overrides` such as `steps=500`."""
    name = resolve_preset(model, name, launch)
    is_preset = name.lower() in list_presets(model)
    path = _get_preset_directory(model) / f"{name.lower()}.toml" if is_preset else expand_user_path(name)
    if not (is_preset or path.is_file()):
        raise UserError(
            f"There is no recipe {name!r}. Choose {', '.join(list_presets(model))} or a TOML file."
        )
    fields = _read_fields(path) if path.is_file() else {}  # a kind needs no file for its default
    recipe = _convert_recipe(model, name, fields | parse_overrides(overrides))
    paths = {name: expand_user_path(value) for name in recipe.path_fields if (value := getattr(recipe, name))}
    # Make paths absolute, since a job may start in another working directory.
    directories = {name: path for name, path in paths.items() if os.path.isdir(path)}  # noqa: PTH112 - never raises
    return structs.replace(recipe, **{name: str(path.resolve()) for name, path in directories.items()})


def parse_overrides(overrides: Iterable[str]) -> dict[str, str]:
    settings = {}
    for override in overrides:
        name, separator, value = override.partition("=")
        if not separator:
            raise UserError(f"{override!r} is not a setting. Write it like marker=arrow.")
        settings[_normalize_key(name)] = value.strip()
    return settings


def _convert_recipe(model: str, name: str, fields: dict[str, object]) -> LoopRecipe:
    recipe_type: type[LoopRecipe] = get_model_kind(model).recipe_type
    try:
        normalized = {key: _normalize_value(recipe_type, key, value) for key, value in fields.items()}
        return msgspec.convert(normalized, recipe_type, strict=False)
    except msgspec.ValidationError as error:
        settings = ", ".join(recipe_type.__struct_fields__)
        raise UserError(f"The recipe {name} is invalid: {error}.\nIts settings are {settings}.") from error


def save_recipe(run: Path, recipe: LoopRecipe) -> None:
    fields = {"format": _FORMAT, "model": recipe.kind_name} | structs.asdict(recipe)
    with atomic_write(run / RECIPE_FILENAME) as temporary_path:
        temporary_path.write_text(
            "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in fields.items()),
            encoding="utf-8",
        )


def read_recipe(run: Path) -> LoopRecipe:
    fields = _read_fields(run / RECIPE_FILENAME)
    return _convert_recipe(str(fields.get("model")), str(run / RECIPE_FILENAME), fields)


def _get_preset_directory(model: str) -> Path:
    return Path(str(files("dopplerlens.resources"))) / "recipes" / model


def _normalize_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _normalize_value(recipe_type: type[LoopRecipe], name: str, value: object) -> object:
    if not isinstance(value, str) or name in recipe_type.path_fields:
        return value
    return re.findall(r"[^\s,+]+", value.lower()) if name in recipe_type.list_fields else value.lower()


def _read_fields(path: Path) -> dict[str, object]:
    try:
        raw_fields = tomllib.loads(read_user_file(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not TOML: {error}. Write lines like steps = 500.") from error
    fields = {_normalize_key(key): value for key, value in raw_fields.items()}
    if len(fields) < len(raw_fields):
        raise UserError(f"{path} gives a setting twice, in two spellings. Keep one.")
    if not isinstance(format_version := fields.pop("format", _FORMAT), int):
        raise UserError(f"{path} has a format that is not an integer. Write format = {_FORMAT}.")
    check_format_version(path, format_version, _FORMAT)
    return fields
