"""Training checkpoints: weights and optimiser state in safetensors, restorable with any process count.

A small checkpoint is one file. Under FSDP, or above `_MAX_FILE_BYTES`, each process writes its own rows of
every tensor to files in `checkpoint-<step>/`, so that no process holds more than one file in host memory.
`checkpoint.safetensors` then holds only the loop's state. It is replaced last, which commits the shards.
"""

import math
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, distributed, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from dopplerlens.core.utils.documents import check_format_version
from dopplerlens.core.utils.errors import ModelError
from dopplerlens.training.weights import Tensors, read_tensors, save_tensors

_CHECKPOINT_FILENAME = "checkpoint.safetensors"
_SINGLE_FILE_FORMAT = 1
_SHARDED_FORMAT = 2
_MAX_FILE_BYTES = 2**31  # a larger tensor gets a file of its own
_SCALER_KEYS = ("scale", "_growth_tracker")  # of fp16's loss scaling
_MOMENT_KEYS = ("exp_avg", "exp_avg_sq")  # of AdamW


def gather_state_dict(network: nn.Module) -> Tensors:
    """Gather the trainable parameters and the buffers on the main process, tied weights once.

    Every process must call this.
    """
    gathered = {}
    for name, tensor in _get_mutable_state(network).items():
        full_tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if _get_rank() == 0:
            gathered[name] = full_tensor.cpu()
    return gathered


def save_checkpoint(
    run: Path,
    network: nn.Module,
    optimiser: torch.optim.Optimizer,
    scaler: torch.GradScaler | None,
    settings: dict[str, str],
    step: int,
) -> None:
    """Save the state that a resume after `step` steps needs. Every process must call this."""
    tensors = {f"weights/{name}": tensor for name, tensor in _get_mutable_state(network).items()}
    for name, parameter in _get_trainable_parameters(network).items():
        tensors |= {f"{key}/{name}": tensor for key, tensor in optimiser.state.get(parameter, {}).items()}
    is_sharded = (
        any(isinstance(tensor, DTensor) for tensor in tensors.values())
        or sum(tensor.nbytes for tensor in tensors.values()) > _MAX_FILE_BYTES
    )
    shard_directory = _get_shard_directory(run, step)
    if is_sharded:
        tensors = {"loop/shard_counts": torch.tensor(_save_shards(shard_directory, tensors))}
    if _get_rank() != 0:
        return
    loop_state = {"step": step, "format": _SHARDED_FORMAT if is_sharded else _SINGLE_FILE_FORMAT}
    if scaler:
        loop_state |= {name: scaler.state_dict()[name] for name in _SCALER_KEYS}
    tensors |= {f"loop/{name}": torch.tensor(value) for name, value in loop_state.items()}
    save_tensors(run / _CHECKPOINT_FILENAME, tensors, settings)
    for directory in run.glob("checkpoint-[0-9]*"):
        if directory != shard_directory:
            shutil.rmtree(directory, ignore_errors=True)


def restore_checkpoint(
    run: Path,
    network: nn.Module,
    optimiser: torch.optim.Optimizer,
    scaler: torch.GradScaler | None,
    settings: dict[str, str],
) -> int:
    """Load the run's checkpoint, if it has one, and return the number of steps done."""
    path = run / _CHECKPOINT_FILENAME
    if not path.exists():
        return 0
    tensors, saved_settings = read_tensors(path, "Delete it to train from the start.")
    check_format_version(path, int(tensors.get("loop/format", _SINGLE_FILE_FORMAT)), _SHARDED_FORMAT)
    changes = ", ".join(
        f"{name} {saved_settings[name]} to {value}"
        for name, value in settings.items()
        if saved_settings.get(name, value) != value
    )
    if changes:
        print(f"Changed since the checkpoint, so the recipe no longer repeats this run: {changes}.")
    chunks = defaultdict[str, list[Tensor]](list)  # each tensor's blocks of rows, in order; memory-mapped
    for file_tensors in (tensors, *_read_shards(run, tensors)):
        for key, chunk in file_tensors.items():
            chunks[key].append(chunk)

    state = _get_mutable_state(network)
    parameters = _get_trainable_parameters(network)
    if any(_get_joined_shape(chunks[f"weights/{name}"]) != parameters[name].shape for name in parameters):
        raise ModelError(f"The checkpoint is of another network: {changes}. Undo that, or start a new run.")
    for name, tensor in state.items():
        _copy_local_rows(chunks[f"weights/{name}"], tensor)
    for name, parameter in parameters.items():
        if chunks[f"step/{name}"]:  # a parameter has optimiser state once it has had a gradient
            moments = {key: torch.empty_like(parameter) for key in _MOMENT_KEYS}
            for key, moment in moments.items():
                _copy_local_rows(chunks[f"{key}/{name}"], moment)
            step_count = chunks[f"step/{name}"][0].to(parameter.device, copy=True)
            optimiser.state[parameter] = {"step": step_count, **moments}
    if scaler:
        saved_state = {name: chunk.item() for name in _SCALER_KEYS for chunk in chunks[f"loop/{name}"]}
        scaler.load_state_dict(scaler.state_dict() | saved_state)
    return int(tensors["loop/step"])


def _get_shard_directory(run: Path, step: int) -> Path:
    return run / f"checkpoint-{step}"


def _get_shard_path(directory: Path, rank: int, index: int) -> Path:
    return directory / f"rank{rank}-{index}.safetensors"


def _save_shards(directory: Path, tensors: Tensors) -> list[int]:
    """Save this process's rows of `tensors`. Return each process's file count, once all have finished."""
    shards: list[Tensors] = []
    free_bytes = 0
    for name, tensor in tensors.items():
        if isinstance(tensor, DTensor):
            tensor = tensor.to_local()
        elif _get_rank() != 0:  # a replica of the main process's tensor
            continue
        if not shards or tensor.nbytes > free_bytes:
            shards.append({})
            free_bytes = _MAX_FILE_BYTES
        shards[-1][name] = tensor
        free_bytes -= tensor.nbytes
    for index, shard in enumerate(shards):
        save_tensors(_get_shard_path(directory, _get_rank(), index), shard)
    if not distributed.is_initialized():
        return [len(shards)]
    shard_counts = [0] * distributed.get_world_size()
    distributed.all_gather_object(shard_counts, len(shards))
    return shard_counts


def _read_shards(run: Path, loop_tensors: Tensors) -> Iterator[Tensors]:
    """Yield the tensors of each shard file that the checkpoint's `loop_tensors` list, in order of rank."""
    directory = _get_shard_directory(run, int(loop_tensors["loop/step"]))
    hint = f"Copy it again, or delete {_CHECKPOINT_FILENAME} to train from the start."
    for rank, shard_count in enumerate(loop_tensors.get("loop/shard_counts", ())):
        for index in range(shard_count):
            yield read_tensors(_get_shard_path(directory, rank, index), hint)[0]


def _get_joined_shape(chunks: Sequence[Tensor]) -> tuple[int, ...] | None:
    """Return the shape of `chunks` concatenated along their rows, or None if there are none."""
    if len(chunks) > 1:
        return sum(map(len, chunks)), *chunks[0].shape[1:]
    return chunks[0].shape if chunks else None


@torch.no_grad()
def _copy_local_rows(chunks: Sequence[Tensor], target: Tensor) -> None:
    """Copy into `target` the rows of the concatenated `chunks` that this process holds."""
    start = 0  # the index in the current chunk of this process's first row
    if isinstance(target, DTensor):  # FSDP divides the rows as `torch.chunk` does
        start = _get_rank() * math.ceil(len(target) / distributed.get_world_size())
        target = target.to_local()
    remaining: Tensor = torch.atleast_1d(target)  # type: ignore[no-untyped-call]
    for chunk in map(torch.atleast_1d, chunks):
        rows = chunk[start : start + len(remaining)]
        remaining[: len(rows)] = rows
        remaining = remaining[len(rows) :]
        start = max(start - len(chunk), 0)


def _get_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def _unwrap_ddp(network: nn.Module) -> nn.Module:
    return network.module if isinstance(network, DistributedDataParallel) else network


def _get_trainable_parameters(network: nn.Module) -> Tensors:
    return {name: weight for name, weight in _unwrap_ddp(network).named_parameters() if weight.requires_grad}


def _get_mutable_state(network: nn.Module) -> Tensors:
    """Return views of the trainable parameters and the buffers. A frozen base model may be large."""
    names = _get_trainable_parameters(network).keys() | dict(_unwrap_ddp(network).named_buffers()).keys()
    return {name: tensor for name, tensor in _unwrap_ddp(network).state_dict().items() if name in names}
