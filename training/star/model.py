"""Load a Hugging Face vision-language model, and run it on a prefix tree with its architecture unchanged.

No code of the model's repository is executed. Normalisation and LoRA layers are replaced by fused equivalents
that launch fewer kernels and keep their weight names.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, vision_utils

from dopplerlens.core.utils.arrays import Ints
from dopplerlens.core.utils.errors import ModelError
from dopplerlens.training.devices import GraphCache, has_gpu_bf16
from dopplerlens.training.star.prompts import ImageInput, PromptBuilder, Size
from dopplerlens.training.star.tree import (
    Chains,
    PrefixTree,
    TreeAttention,
    build_attention_plan,
    build_bias,
    compute_chain_attention,
    compute_masked_attention,
    enable_tree_attention,
)
from dopplerlens.training.weights import translate_load_errors

# These families have causal attention and accept precomputed image features, as prefix sharing requires.
TREE_FAMILIES = ("idefics3", "smolvlm", "qwen3_vl")
_PIXEL_FAMILIES = ("qwen2_5_vl",)  # pretrained on resized-image pixel coordinates; others use 0-1000

type Grids = tuple[tuple[int, ...], ...]  # of each image: frames, rows and columns of patches

MAX_CACHE_BYTES = 2**29  # of a frozen vision tower's features

_NORM_CLASSES = ("LlamaRMSNorm", "Qwen3VLTextRMSNorm")


def load_processor(name: str) -> Any:
    with translate_load_errors(name):
        processor = AutoProcessor.from_pretrained(name, trust_remote_code=False)  # type: ignore[no-untyped-call]
    if not hasattr(processor, "image_processor"):
        raise ModelError(f"{name} has no image processor, so it cannot see a frame.")
    return processor


def read_model_family(name: str) -> str:
    with translate_load_errors(name):
        return str(AutoConfig.from_pretrained(_resolve_base_model(name), trust_remote_code=False).model_type)


def has_pixel_coordinates(name: str) -> bool:
    return read_model_family(name) in _PIXEL_FAMILIES


def load_weights(name: str, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """Load the model or adapter `name`. `dtype` defaults to bf16 on a GPU that supports it, else fp32.

    An adapter is merged into its base only in fp32.
    """
    with translate_load_errors(name):
        network = AutoModelForImageTextToText.from_pretrained(
            base := _resolve_base_model(name),
            use_safetensors=True,  # a pickled checkpoint can run code
            trust_remote_code=False,
            dtype=dtype or (torch.bfloat16 if has_gpu_bf16(device) else torch.float32),
            device_map=device,
        )
        if base == name:
            return network
        from peft import PeftModel

        adapted = PeftModel.from_pretrained(network, name, autocast_adapter_dtype=False)
        # A bf16 weight has 8 significant bits, so merging would round away much of a small update.
        return adapted.merge_and_unload() if network.dtype == torch.float32 else adapted.get_base_model()


def _resolve_base_model(name: str) -> str:
    if not (Path(name) / "adapter_config.json").is_file():
        return name
    if not (Path(name) / "adapter_model.safetensors").is_file():
        raise ModelError(f"{name} has no adapter_model.safetensors. Save the adapter in that format.")
    from peft import PeftConfig

    return str(PeftConfig.from_pretrained(name).base_model_name_or_path)


class ImageEncoder:
    """Runs the vision tower of `model`, and caches its features while it is frozen."""

    def __init__(self, model: Any, prompt_builder: PromptBuilder, *, is_frozen: bool) -> None:
        self._model = model
        self._prompt_builder = prompt_builder
        self._is_frozen = is_frozen
        self._features: OrderedDict[ImageInput, Tensor] = OrderedDict()  # least recently used first
        # Unbounded, since a CUDA graph keeps only the addresses of these tensors.
        self._get_grid_inputs = lru_cache(None)(self._compute_grid_inputs)

    def encode_images(
        self,
        image_inputs: Sequence[ImageInput],
        load_image: Callable[[ImageInput], Tensor],
        graphs: GraphCache | None = None,
    ) -> Tensor:
        """Return (levels, tokens of all `image_inputs`, hidden size). Only Qwen3-VL has several levels.

        `load_image` returns (height, width, 3) uint8, and is called only for images that are not cached.
        """
        cache = self._features if self._is_frozen else OrderedDict()
        if missing := [
            image_input for image_input in dict.fromkeys(image_inputs) if image_input not in cache
        ]:
            images = [[load_image(image_input).permute(2, 0, 1)] for image_input in missing]
            inputs = self._prompt_builder.preprocess_images(images, self._model.device)
            with torch.set_grad_enabled(torch.is_grad_enabled() and not self._is_frozen):
                cache.update(zip(missing, self._run_tower(inputs, graphs), strict=True))
        for image_input in image_inputs:
            cache.move_to_end(image_input)
        features = torch.cat([cache[image_input] for image_input in image_inputs], 1)
        while cache and len(cache) * features.nbytes > MAX_CACHE_BYTES * len(image_inputs):
            cache.popitem(last=False)
        return features

    def _run_tower(self, inputs: Any, graphs: GraphCache | None) -> list[Tensor]:
        """Return (levels, tokens, hidden size) for each image."""
        if "image_grid_thw" not in inputs:
            inputs = inputs.to(self._model.device)
            output = self._model.base_model.get_image_features(
                inputs.pixel_values, inputs.get("pixel_attention_mask"), return_dict=True
            )
            return [features[None] for features in output.pooler_output]
        grids = tuple(map(tuple, inputs.image_grid_thw.tolist()))
        patch_counts = inputs.image_grid_thw.prod(1)
        if graphs:  # one image at a time, so that one graph serves clips of any length
            return [
                graphs.run_graph(partial(self._run_qwen_tower, (grid,)), patches, key=grid)
                for grid, patches in zip(grids, inputs.pixel_values.split(patch_counts.tolist()), strict=True)
            ]
        token_counts = patch_counts // self._model.base_model.visual.spatial_merge_unit
        features = self._run_qwen_tower(grids, inputs.pixel_values)
        # Copies, since a cached view would keep the whole batch in memory.
        return [part.clone() for part in torch.split(features, token_counts.tolist(), 1)]

    def _run_qwen_tower(self, grids: Grids, patches: Tensor) -> Tensor:
        tower = self._model.base_model.visual
        output = tower(patches.to(tower.dtype), **self._get_grid_inputs(grids), return_dict=True)
        return torch.stack([output.pooler_output, *output.deepstack_features])

    def _compute_grid_inputs(self, grids: Grids) -> dict[str, Tensor]:
        """Precompute the tower's grid-derived inputs, to avoid a device synchronisation in each block."""
        tower = self._model.base_model.visual
        grid_thw = torch.tensor(grids)
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grid_thw,
            tower.num_grid_per_side,
            tower.interpolation_mode,
            tower.interpolation_align_corners,
            tower.spatial_merge_size,
        )
        positions = vision_utils.get_vision_position_ids(grid_thw, tower.spatial_merge_size)
        on_device = {"interp_indices": indices, "interp_weights": weights, "position_ids": positions}
        return {"grid_thw": grid_thw} | {name: on_device[name].to(tower.device) for name in on_device}


class _FusedRmsNorm(nn.Module):
    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight = norm.weight
        self._epsilon = norm.variance_epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):  # the kernel accumulates in fp32 itself
            return functional.rms_norm(hidden, self.weight.shape, self.weight.to(hidden.dtype), self._epsilon)


class _FusedLoraLinear(LoraLinear):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        (name,) = self.active_adapters
        rows = x.flatten(0, -2)
        output: Tensor = self.base_layer(rows)
        layers: Any = self.lora_A[name], self.lora_B[name]
        down, up = (layer.weight.to(output.dtype) for layer in layers)
        output.addmm_(functional.linear(rows, down), up.T, alpha=self.scaling[name])
        return output.view(*x.shape[:-1], -1)


def fuse_layers(model: nn.Module) -> None:
    """Change `model` in place. LoRA variants such as DoRA keep peft's own layers."""
    for name, module in list(model.named_modules()):
        if type(module).__name__ in _NORM_CLASSES:
            model.set_submodule(name, _FusedRmsNorm(module))
        elif type(module) is LoraLinear and not module.lora_variant and not any(module.lora_bias.values()):
            module.__class__ = _FusedLoraLinear


class NodeTensors(NamedTuple):
    """The tensors of a tree's nodes from a start index on. Row indices are relative to that start."""

    tokens: Tensor  # (nodes,)
    positions: Tensor  # (3, nodes): time, row and column
    image_rows: Tensor  # (image tokens,)
    output_rows: Tensor  # (outputs,), whose logits are returned


class PackedTree(NamedTuple):
    """The inputs of a forward pass over a whole tree. A DataLoader worker can build it."""

    nodes: NodeTensors
    attention_plan: Chains | Tensor
    image_inputs: list[ImageInput]  # in the order of `nodes.image_rows`
    images: dict[ImageInput, Tensor]  # (height, width, 3) uint8


def build_node_tensors(tree: PrefixTree, output_nodes: Sequence[int], start: int = 0) -> NodeTensors:
    tokens = np.array(tree.tokens[start:])
    arrays = (
        tokens,
        np.array(tree.positions[start:]).T.copy(),
        np.flatnonzero(tokens == tree.image_id),
        np.array(output_nodes, np.int64) - start,
    )
    return NodeTensors(*map(torch.from_numpy, arrays))


class TreeNetwork(nn.Module):
    """Runs the decoder of `model` on a `PrefixTree`, so that a shared prefix is computed once."""

    def __init__(self, model: Any, prompt_builder: PromptBuilder, *, frozen_vision: bool = True) -> None:
        super().__init__()
        self.model = model
        self._prompt_builder = prompt_builder
        self.image_encoder = ImageEncoder(model, prompt_builder, is_frozen=frozen_vision)
        self._has_3d_positions = hasattr(model.base_model, "get_rope_index")
        self._get_layout = lru_cache(8)(self._compute_image_layout)
        enable_tree_attention(model.get_decoder())
        fuse_layers(model)

    def create_tree(self) -> PrefixTree:
        return PrefixTree(
            self._prompt_builder.image_id, lambda image_input: self._get_layout(image_input.size)
        )

    def load_image(self, image_input: ImageInput) -> Tensor:
        # Copy the cached array, since a DataLoader moves a tensor's storage to shared memory.
        return torch.tensor(self._prompt_builder.render_image(image_input))

    def pack_tree(
        self, tree: PrefixTree, output_nodes: Sequence[int], *, has_flash_attention: bool = False
    ) -> PackedTree:
        """Decode the images of `tree` and plan its attention, on the CPU and without reading weights."""
        image_inputs = [image_input for _, image_input in tree.image_inputs]
        return PackedTree(
            build_node_tensors(tree, output_nodes),
            build_attention_plan(tree, has_flash_attention=has_flash_attention),
            image_inputs,
            {image_input: self.load_image(image_input) for image_input in dict.fromkeys(image_inputs)},
        )

    def forward(self, packed: PackedTree) -> Tensor:
        """Return the (outputs, vocabulary) logits. `packed` is on the model's device."""
        if isinstance(plan := packed.attention_plan, Chains):
            attend = partial(compute_chain_attention, plan)
        else:
            attend = partial(compute_masked_attention, build_bias(plan, self.model.dtype))
        features = self.image_encoder.encode_images(packed.image_inputs, packed.images.__getitem__)
        return self.run_decoder(packed.nodes, features, attend)

    def run_decoder(self, nodes: NodeTensors, features: Tensor, attend: TreeAttention) -> Tensor:
        """Return the (outputs, vocabulary) logits, given (levels, image tokens, hidden size) `features`.

        Unlike the model's own `forward`, this never synchronises with the CPU, so a CUDA graph can record it.
        """
        decoder = self.model.get_decoder()
        hidden = decoder.embed_tokens(nodes.tokens)[None]
        levels = features.to(hidden.dtype)[:, None].unbind()
        if levels:
            hidden = hidden.index_copy(1, nodes.image_rows, levels[0])
        positions = nodes.positions[:, None] if self._has_3d_positions else nodes.positions[:1]
        rotation = decoder.rotary_emb(hidden, positions)
        for depth, layer in enumerate(decoder.layers, start=1):
            hidden = layer(hidden, position_embeddings=rotation, tree_attention=attend)
            if depth < len(levels):  # Qwen3-VL adds its other levels after the first layers
                hidden = hidden.index_add(1, nodes.image_rows, levels[depth])
        logits: Tensor = self.model.lm_head(decoder.norm(hidden.index_select(1, nodes.output_rows)))
        return logits[0].float()

    def _compute_image_layout(self, size: Size) -> Ints:
        """Return the (tokens, 3) time, row and column positions of an image's tokens, from 0."""
        inputs = self._prompt_builder.get_blank_inputs(size)
        if not self._has_3d_positions:
            token_count = int((inputs.input_ids == self._prompt_builder.image_id).sum())
            return np.arange(token_count)[:, None].repeat(3, 1)
        positions: Ints = self.model.base_model.get_rope_index(**inputs)[0][:, 0].T.numpy()
        return positions
