"""Incremental decoding on a prefix tree, and constrained decoding of numbers.

A decoded number always parses, and its interval comes from the same token probabilities. Each node is
computed once. On a GPU, short passes replay CUDA graphs.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dopplerlens.training.devices import GraphCache
from dopplerlens.training.star.model import NodeTensors, TreeNetwork, build_node_tensors
from dopplerlens.training.star.tree import KeyValueCache, PrefixTree

_NUMBER_PREFIX = re.compile(r"-?(\d(\d?(\.\d{0,2})?))?")
_COMPLETE_NUMBER = re.compile(r"-?\d\d?\.\d\d")
_NUMBER_WITH_DECIMALS = re.compile(r".*\.\d+")
# The limits on the non-greedy beams that a pass expands.
_MAX_ALTERNATIVES = 6
_MIN_PROBABILITY = 0.01

# A graph has fixed shapes, so counts are padded to multiples of these.
_SHORT_PASS_NODES = 16
_NODE_MULTIPLE = 64
_KEY_MULTIPLE = 256
_MAX_GRAPHED_NODES = 1280  # the kernels of a longer pass take longer than their launches


class NumberGrammar:
    """The tokens that can continue a number with up to two integer digits and exactly two decimals."""

    def __init__(self, tokenizer: Any, reply_prefix: str) -> None:
        self.reply_prefix = reply_prefix
        numeric_tokens = (
            token for piece, token in tokenizer.get_vocab().items() if re.fullmatch(r".?[-0-9.]*", piece)
        )
        self._texts = {token: str(tokenizer.decode([token])) for token in sorted(numeric_tokens)}
        self.tokens = list(self._texts)  # every token that can occur in a number
        self.columns = {token: column for column, token in enumerate(self.tokens)}
        self.get_allowed_tokens = lru_cache(None)(self._compute_allowed_tokens)

    def _compute_allowed_tokens(self, pattern: str, signed: bool) -> dict[int, str]:
        """Return the text by token id of each token that may follow `pattern`.

        `pattern` is the reply so far, with every digit replaced by 0.
        """

        def is_valid_prefix(reply: str) -> bool:
            number = reply.removeprefix(self.reply_prefix)
            return (
                reply.startswith(self.reply_prefix)
                and bool(_NUMBER_PREFIX.fullmatch(number))
                and (signed or "-" not in number)
            )

        return {
            token: text
            for token, text in self._texts.items()
            if text and text.isascii() and is_valid_prefix(pattern + text)
        }


class _Beam(NamedTuple):
    node: int
    reply: str  # the text decoded so far
    probability: float


class NumberSearch:
    """Greedy constrained decoding of a number, with alternative beams for its interval."""

    def __init__(self, grammar: NumberGrammar, tree: PrefixTree, node: int, *, signed: bool) -> None:
        self._grammar = grammar
        self._tree = tree
        self._signed = signed
        self.reply = ""
        self._active_beams = [_Beam(node, "", 1.0)]
        self._finished_beams: list[tuple[str, float]] = []

    @property
    def pending_nodes(self) -> list[int]:
        return [beam.node for beam in self._active_beams]

    @property
    def value(self) -> float:
        return float(self.reply) + 0.0

    def advance_beams(self, logits: Iterable[Tensor]) -> None:
        """Extend each beam by a token. `logits` has a row per pending node, with `grammar.tokens` first."""
        candidates = []  # (probability, beam, token, token text)
        for beam, beam_logits in zip(self._active_beams, logits, strict=True):
            allowed_tokens = self._grammar.get_allowed_tokens(re.sub(r"\d", "0", beam.reply), self._signed)
            columns = [self._grammar.columns[token] for token in allowed_tokens]
            probabilities = (beam_logits[columns].softmax(0) * beam.probability).tolist()
            candidates += [
                (probability, beam, *choice)
                for probability, choice in zip(probabilities, allowed_tokens.items(), strict=True)
            ]
        candidates.sort(key=lambda candidate: -candidate[0])
        greedy_candidate = next(
            (candidate for candidate in candidates if candidate[1].reply == self.reply), None
        )
        self._active_beams = []
        alternative_count = 0
        for candidate in candidates:
            probability, beam, token, text = candidate
            reply = beam.reply + text
            if candidate is greedy_candidate:
                self.reply = reply
                should_expand = not _COMPLETE_NUMBER.fullmatch(reply.strip())
            else:
                should_expand = (
                    alternative_count < _MAX_ALTERNATIVES
                    and probability > _MIN_PROBABILITY
                    and not _NUMBER_WITH_DECIMALS.fullmatch(reply)
                )
                alternative_count += should_expand
            if should_expand:
                self._active_beams.append(_Beam(self._tree.add_path([token], beam.node), reply, probability))
            else:
                self._finished_beams.append((reply.strip(), probability))

    def compute_interval(self) -> tuple[float, float]:
        """Return the central 90% interval, extended to contain `value`.

        The probability of an incomplete number is spread uniformly over its possible values.
        """
        lows, highs = np.array([_compute_value_range(text) for text, _ in self._finished_beams]).T
        edges = np.unique([lows, highs])
        cdf = np.clip((edges[:, None] - lows) / (highs - lows), 0, 1) @ [
            probability for _, probability in self._finished_beams
        ]
        low, high = np.interp([0.05, 0.95], cdf, edges).round(2).tolist()
        return min(low, self.value) + 0.0, max(high, self.value) + 0.0


def _compute_value_range(text: str) -> tuple[float, float]:
    """Return the bounds of the values that the number prefix `text` represents."""
    digits = text.lstrip("-")
    width = 10.0 ** -len(digits.partition(".")[2]) if digits else 10.0
    low = float(digits or 0) - 0.005  # replies are rounded to hundredths
    return (-low - width, -low) if text.startswith("-") else (low, low + width)


class IncrementalDecoder:
    """Runs a growing `PrefixTree` on a key-value cache."""

    def __init__(self, network: TreeNetwork) -> None:
        self._network = network
        self._device = network.model.device
        self.tree = network.create_tree()
        self._computed_count = 0
        self._cache = KeyValueCache(network.model.get_decoder())
        self._image_graphs, self._decoder_graphs = (
            GraphCache(self._device) if self._device.type == "cuda" else None for _ in range(2)
        )

    def truncate_tree(self, node_count: int) -> None:
        self.tree.truncate_nodes(node_count)
        self._computed_count = min(self._computed_count, node_count)

    def compute_logits(self, output_nodes: Sequence[int]) -> Tensor:
        """Run the nodes added since the last call. Return (outputs, vocabulary) logits for some of them."""
        tree = self.tree
        start = self._computed_count
        features = torch.zeros(0, 0, 0, device=self._device)
        if image_inputs := [image_input for node, image_input in tree.image_inputs if node >= start]:
            features = self._network.image_encoder.encode_images(
                image_inputs, self._network.load_image, self._image_graphs
            )
        nodes = build_node_tensors(tree, output_nodes, start)
        mask = torch.from_numpy(tree.build_mask(start))
        graphs = self._decoder_graphs if output_nodes and len(mask) <= _MAX_GRAPHED_NODES else None
        if graphs:
            nodes, mask = _pad_pass(nodes, mask)
        if self._cache.ensure_capacity(mask.shape[1]) and self._decoder_graphs:
            self._decoder_graphs.clear_graphs()
        inputs = (features, torch.arange(start, start + len(mask)), mask, *nodes)
        if graphs:
            logits = graphs.run_graph(self._run_pass, *inputs)
        else:
            logits = self._run_pass(*(tensor.to(self._device) for tensor in inputs))
        self._computed_count = len(tree)
        return logits[: len(output_nodes)]

    def _run_pass(self, features: Tensor, slots: Tensor, mask: Tensor, *nodes: Tensor) -> Tensor:
        attend = self._cache.build_attention(slots, mask)
        return self._network.run_decoder(NodeTensors(*nodes), features, attend)


def _pad_pass(nodes: NodeTensors, mask: Tensor) -> tuple[NodeTensors, Tensor]:
    """Pad `nodes` and `mask` to the fixed shapes of a CUDA graph.

    No node attends to the padding. It writes to cache slots past the tree, which later nodes reuse.
    """
    node_count, key_count = mask.shape
    node_padding = -node_count % (_SHORT_PASS_NODES if node_count <= _SHORT_PASS_NODES else _NODE_MULTIPLE)
    key_padding = node_padding + -(key_count + node_padding) % _KEY_MULTIPLE
    padded = nodes._replace(
        tokens=functional.pad(nodes.tokens, (0, node_padding)),
        positions=functional.pad(nodes.positions, (0, node_padding)),
        output_rows=functional.pad(nodes.output_rows, (0, -len(nodes.output_rows) % _SHORT_PASS_NODES)),
    )
    return padded, functional.pad(mask, (0, key_padding, 0, node_padding))
