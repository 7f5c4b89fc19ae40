"""Read and write safetensors files, and turn a failure to load weights into a `ModelError`."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dopplerlens.core.utils.documents import check_format_version
from dopplerlens.core.utils.errors import ModelError, UserError
from dopplerlens.core.utils.files import atomic_write, flush_to_disk

Tensors = dict[str, Tensor]

MODEL_FILENAME = "model.safetensors"  # relative to the run directory
_RECOVERY_HINT = "Copy the run directory again, or resume its job."

_DEVICE_ERROR_PATTERN = re.compile(
    r"CUDA (driver|error)|CUBLAS_STATUS|NVIDIA driver|MPS backend|allocate memory"
)


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with atomic_write(path) as temporary_path:
        try:
            save_file(
                {name: tensor.contiguous() for name, tensor in tensors.items()}, temporary_path, metadata
            )
        except SafetensorError as error:
            raise OSError(str(error)) from error
        temporary_path.chmod(path.parent.stat().st_mode & 0o666)  # inherit the directory's permissions
        flush_to_disk(temporary_path)


def read_tensors(path: Path, hint: str) -> tuple[Tensors, dict[str, str]]:
    """Return a file's tensors and its metadata."""
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{path} is missing or damaged. {hint}") from error


def save_network(path: Path, weights: Tensors, config: msgspec.Struct, version: int) -> None:
    """Save `weights` with `config` under the metadata key `design`, so that the two always agree."""
    save_tensors(path, weights, {"version": str(version), "design": msgspec.json.encode(config).decode()})


def read_network[Config: msgspec.Struct, Network](
    path: Path,
    config_type: type[Config],
    max_version: int,
    build_network: Callable[[Tensors, Config], Network],
    description: str,
) -> tuple[Network, Config]:
    """Read a file from `save_network`, and return `build_network(weights, config)` and the config.

    `description` names the expected network in the error for a file that holds another. `build_network` must
    stay on the CPU, so that a device error is not attributed to the file.
    """
    weights, metadata = read_tensors(path, _RECOVERY_HINT)
    try:
        check_format_version(path, int(metadata.get("version", max_version)), max_version)
        config = msgspec.json.decode(metadata.get("design", ""), type=config_type)
        return build_network(weights, config), config
    except (ValueError, msgspec.DecodeError, RuntimeError) as error:
        if "allocate memory" in str(error):
            raise
        raise ModelError(f"{path} is not {description}. {_RECOVERY_HINT}") from error


@contextmanager
def translate_load_errors(name: str, model_description: str = "vision-language model") -> Iterator[None]:
    """Re-raise a failure to load `name` as `ModelError`. Device and memory errors propagate."""
    try:
        yield
    except (UserError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # transformers has no common exception for a bad name, directory or file
        if isinstance(error, torch.AcceleratorError) or _DEVICE_ERROR_PATTERN.search(str(error)):
            raise
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
        raise ModelError(
            f"Cannot load {name}: {cause}\nGive the name or path of a {model_description} in safetensors."
        ) from error
