"""Select the device and the precision, distribute a network with DDP or FSDP, and replay CUDA graphs."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import InitProcessGroupKwargs
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from dopplerlens.core.jobs.records import Device
from dopplerlens.core.utils.errors import UserError
from dopplerlens.training.model_kind import LoopRecipe

_PROCESS_GROUP_TIMEOUT = timedelta(hours=6)  # other ranks wait while the main process prepares the data

_MAX_GRAPHS = 12


def select_device(requested_device: Device = "auto") -> torch.device:
    if requested_device == "cpu":
        return torch.device("cpu")
    available_device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if requested_device not in ("auto", available_device.type):
        raise UserError(
            f"PyTorch finds no {requested_device} device on this machine. Use --device cpu or auto."
        )
    return available_device


def has_gpu_bf16(device: torch.device) -> bool:
    """Return whether `device` is a CUDA GPU with native bf16 support."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def has_cpu_bf16(device: torch.device) -> bool:
    """Return whether `device` is a CPU with AVX-512 BF16.

    bf16 is then over twice as fast for large matrix products, but not for small ones.
    """
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def create_accelerator(requested_device: Device, recipe: LoopRecipe) -> Accelerator:
    device = select_device(requested_device)
    precision = recipe.precision
    if precision == "auto":
        precision = "bf16" if has_gpu_bf16(device) else "fp32"
    if precision == "fp16" and device.type == "cpu":
        raise UserError("fp16 needs a GPU. Set the recipe's precision to auto, fp32 or bf16.")
    process_group_kwargs = InitProcessGroupKwargs(
        "gloo" if device.type == "cpu" else "nccl", timeout=_PROCESS_GROUP_TIMEOUT
    )
    mixed_precision = "no" if precision == "fp32" else precision
    return Accelerator(
        cpu=device.type == "cpu",
        mixed_precision=mixed_precision,
        kwargs_handlers=[process_group_kwargs] if torch.distributed.is_torchelastic_launched() else [],
    )


def prepare_network_and_optimiser(
    network: nn.Module, recipe: LoopRecipe, accelerator: Accelerator
) -> tuple[nn.Module, Any]:
    """Return `network` on the device, wrapped for DDP or FSDP, and its AdamW optimiser."""
    network.to(accelerator.device)
    if recipe.parallel == "fsdp" and accelerator.use_distributed:
        # Accelerate's FSDP plugin does not support the CPU, where this is tested.
        network.to(memory_format=torch.contiguous_format)
        mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
        module_lists = [module for module in network.modules() if isinstance(module, nn.ModuleList)]
        for submodule in (*(block for blocks in module_lists for block in blocks), network):
            if any(parameter.requires_grad for parameter in submodule.parameters()):
                fully_shard(submodule, mesh=mesh)
    else:
        network = accelerator.prepare(network)
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(
        trainable, recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
    )
    return network.train(), accelerator.prepare(optimiser)


def format_training_setup(accelerator: Accelerator, network: nn.Module) -> str:
    parameter_count = sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad)
    precision = "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision
    return (
        f"{accelerator.num_processes} × {accelerator.device.type} in {precision}: {parameter_count:,} "
        "trainable parameters."
    )


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class GraphCache:
    """The most recently used graphs, one for each key and combination of input shapes."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()

    def run_graph(self, function: Callable[..., Tensor], *inputs: Tensor, key: Hashable = None) -> Tensor:
        """Return `function(*inputs)`, computed on the device. `inputs` may be on the CPU.

        `function` must not synchronise with the CPU, and must be idempotent: a capture calls it twice.
        `key` identifies whatever else its kernels depend on.
        """
        key = key, *(tensor.shape for tensor in inputs)
        if key not in self._graphs:
            self._graphs[key] = self._capture_graph(function, inputs)
            if len(self._graphs) > _MAX_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(key)
        graph, static_inputs, output = self._graphs[key]
        for static_input, tensor in zip(static_inputs, inputs, strict=True):
            static_input.copy_(tensor, non_blocking=True)
        graph.replay()
        return output.clone()

    def clear_graphs(self) -> None:
        self._graphs.clear()

    def _capture_graph(self, function: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> _Graph:
        static_inputs = [tensor.to(self._device, copy=True) for tensor in inputs]
        function(*static_inputs)  # libraries allocate their workspaces on the first call
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = function(*static_inputs)
        return _Graph(graph, static_inputs, output)
