"""A prefix tree that packs many prompts into one sequence, and attention over it.

Each shared prefix is stored once. A token attends only to its ancestors, at their positions in its own
prompt, so its output equals that of its prompt alone. Training packs a clip's questions into a tree, and
attends with a dense mask or FlashAttention. Inference grows a tree on a key-value cache.

Every attention function takes `query` (1, heads, nodes, head_dim) and `key` and `value` (1, key_heads, nodes,
head_dim), and returns (1, nodes, heads, head_dim).
"""

from collections.abc import Callable, Iterable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from dopplerlens.core.utils.arrays import Bools, Ints
from dopplerlens.training.star.prompts import ImageInput

ROOT = -1

type TreeAttention = Callable[[Any, Tensor, Tensor, Tensor], Tensor]  # the attention module comes first

_IMPLEMENTATION = "dopplerlens_tree"
# Each chain copies its ancestors' keys. Past this many copies per node, a dense mask takes less memory.
_MAX_KEY_COPIES = 16
_CACHE_GROWTH = 256  # nodes


class PrefixTree:
    def __init__(self, image_id: int, layout: Callable[[ImageInput], Ints]) -> None:
        """`layout` gives the (tokens, 3) positions of an image's tokens, counted from its first."""
        self.image_id = image_id
        self._layout = layout
        self.tokens: list[int] = []
        self.positions: list[list[int]] = []
        self.image_inputs: list[tuple[int, ImageInput]] = []  # with the node at which each begins
        # A chain is a run of nodes in which each is the child of the one before it.
        self._chain_starts: list[int] = []  # of each node
        self._chain_parents: dict[int, int] = {}  # by the chain's first node
        self._next_position = {ROOT: 0}
        self._children: dict[tuple[int, int | ImageInput], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def add_path(self, items: Iterable[int | ImageInput], node: int = ROOT) -> int:
        """Extend the path that ends at `node` by `items`, reusing existing nodes. Return the last node."""
        for item in items:
            if (node, item) not in self._children:
                self._children[node, item] = self._append_item(node, item)
            node = self._children[node, item]
        return node

    def truncate_nodes(self, node_count: int) -> None:
        del self.tokens[node_count:], self.positions[node_count:], self._chain_starts[node_count:]
        self.image_inputs = [
            (node, image_input) for node, image_input in self.image_inputs if node < node_count
        ]
        self._chain_parents = {
            node: parent for node, parent in self._chain_parents.items() if node < node_count
        }
        self._children = {edge: node for edge, node in self._children.items() if node < node_count}

    def get_chains(self, start: int = 0) -> list[range]:
        """Return the chains that partition the nodes from `start` on."""
        starts = [start, *(node for node in self._chain_parents if node > start)]
        return [range(first, stop) for first, stop in pairwise([*starts, len(self)])]

    def get_path(self, node: int) -> list[range]:
        """Return the nodes from the root to `node` inclusive, in order."""
        path = []
        while node != ROOT:
            path.append(range(first := self._chain_starts[node], node + 1))
            node = self._chain_parents[first]
        return path[::-1]

    def build_mask(self, start: int = 0) -> Bools:
        """Return (nodes from `start` on, all nodes), true where the row attends to the column."""
        mask = np.zeros((len(self) - start, len(self)), bool)
        for chain in self.get_chains(start):
            rows = mask[chain.start - start : chain.stop - start]
            for ancestors in self.get_path(chain.start):
                rows[:, ancestors.start : ancestors.stop] = True
            rows[:, chain.start : chain.stop] = np.tri(len(chain), dtype=bool)
        return mask

    def _append_item(self, parent: int, item: int | ImageInput) -> int:
        first = len(self)
        position = self._next_position[parent]
        if isinstance(item, ImageInput):
            self.image_inputs.append((first, item))
            token = self.image_id
            positions = (self._layout(item) + position).tolist()
        else:
            token = item
            positions = [[position] * 3]
        starts_chain = parent == ROOT or parent != first - 1
        if starts_chain:
            self._chain_parents[first] = parent
        self._chain_starts += [first if starts_chain else self._chain_starts[parent]] * len(positions)
        self.tokens += [token] * len(positions)
        self.positions += positions
        self._next_position[len(self) - 1] = max(map(max, positions)) + 1
        return len(self) - 1


class Chains(NamedTuple):
    """A tree as variable-length causal sequences: a chain's queries, and the keys of its whole path."""

    query_offsets: Tensor  # (chains + 1,) int32
    key_offsets: Tensor  # (chains + 1,) int32, into `key_nodes`
    key_nodes: Tensor
    max_query_count: int
    max_key_count: int


def enable_tree_attention(decoder: Any) -> None:
    """Make the layers of `decoder` accept `tree_attention=`. Without that argument they use SDPA."""
    AttentionInterface.register(_IMPLEMENTATION, _dispatch_attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, sdpa_mask)
    decoder.config._attn_implementation = _IMPLEMENTATION


def _dispatch_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    tree_attention: TreeAttention | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if tree_attention is None:
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)
    # Under autocast with fp32 weights, the rotary embedding leaves `query` and `key` in fp32.
    return tree_attention(module, query.to(value.dtype), key.to(value.dtype), value), None


def build_attention_plan(tree: PrefixTree, *, has_flash_attention: bool) -> Chains | Tensor:
    """Return the tree's chains where FlashAttention can use them, and otherwise its boolean mask."""
    chains = tree.get_chains()
    paths = [tree.get_path(chain[-1]) for chain in chains]
    key_counts = [sum(map(len, path)) for path in paths]
    if not has_flash_attention or sum(key_counts) > _MAX_KEY_COPIES * len(tree):
        return torch.from_numpy(tree.build_mask())
    key_nodes = np.concatenate([np.arange(nodes.start, nodes.stop) for path in paths for nodes in path])
    return Chains(
        query_offsets=torch.tensor([0, *(chain.stop for chain in chains)], dtype=torch.int32),
        key_offsets=torch.tensor([0, *accumulate(key_counts)], dtype=torch.int32),
        key_nodes=torch.from_numpy(key_nodes),
        max_query_count=max(map(len, chains)),
        max_key_count=max(key_counts),
    )


def compute_chain_attention(chains: Chains, module: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend in one FlashAttention call, whose causal mask is aligned to the end of each chain's keys."""
    key, value = (tensor[0].transpose(0, 1).index_select(0, chains.key_nodes) for tensor in (key, value))
    # `varlen_attn` may choose another backend, and differs between versions in its support of grouped keys.
    output: Tensor = torch.ops.aten._flash_attention_forward(
        query[0].transpose(0, 1),
        key,
        value,
        chains.query_offsets,
        chains.key_offsets,
        chains.max_query_count,
        chains.max_key_count,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=module.scaling,
    )[0]
    return output[None]


def build_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a boolean `mask` in additive form, since some attention kernels misread a boolean one."""
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(torch.float16).min)


def compute_masked_attention(bias: Tensor, module: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend under the additive (nodes, keys) `bias`."""
    group_size = query.shape[1] // key.shape[1]
    key, value = (tensor.repeat_interleave(group_size, 1) for tensor in (key, value))
    output = functional.scaled_dot_product_attention(
        query, key, value, bias[None, None], scale=module.scaling
    )
    return output.transpose(1, 2)


class KeyValueCache:
    """Every layer's keys and values in one buffer, whose address a CUDA graph can record."""

    def __init__(self, decoder: Any) -> None:
        config = decoder.config
        weight = decoder.norm.weight
        head_dim = decoder.layers[0].self_attn.head_dim
        self._group_size = config.num_attention_heads // config.num_key_value_heads
        self._buffer = weight.new_zeros(len(decoder.layers), 2, config.num_key_value_heads, 0, head_dim)

    def ensure_capacity(self, node_count: int) -> bool:
        """Grow the buffer to hold `node_count` nodes. Return whether it was reallocated."""
        if (missing_count := node_count - self._buffer.shape[3]) > 0:
            self._buffer = functional.pad(self._buffer, (0, 0, 0, missing_count + _CACHE_GROWTH))
        return bool(missing_count > 0)

    def build_attention(self, slots: Tensor, mask: Tensor) -> TreeAttention:
        """Return attention that stores keys at `slots`, then reads the cache under (nodes, keys) `mask`."""
        bias = build_bias(mask, self._buffer.dtype).repeat(self._group_size, 1)[None, None]

        def attend_cached(module: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            layer = self._buffer[module.layer_idx]
            layer[0].index_copy_(1, slots, key[0])
            layer[1].index_copy_(1, slots, value[0])
            keys, values = layer[:, None, :, : mask.shape[1]]
            # The heads that share a key head become its query rows, so that the cache is not copied for each.
            grouped = query.reshape(1, key.shape[1], -1, query.shape[3])
            output = functional.scaled_dot_product_attention(
                grouped, keys, values, bias, scale=module.scaling
            )
            return output.reshape(query.shape).transpose(1, 2)

        return attend_cached
