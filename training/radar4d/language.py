"""A frozen causal language model that reads the radar tokens and scores closed sets of answers.

All six questions and their answers share one forward pass, with an attention mask that isolates them.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dopplerlens.core.scenes.ontology import CLASSES
from dopplerlens.core.utils.errors import ModelError
from dopplerlens.training.devices import has_cpu_bf16, has_gpu_bf16
from dopplerlens.training.radar4d.recipe import PROMPTS, list_answer_words
from dopplerlens.training.weights import translate_load_errors

_MODEL_DESCRIPTION = "causal language model"


def read_hidden_size(name: str) -> int:
    from transformers import AutoConfig

    with translate_load_errors(name, _MODEL_DESCRIPTION):
        return int(AutoConfig.from_pretrained(name, trust_remote_code=False).get_text_config().hidden_size)


class Backbone:
    """The frozen language model `name`, with all questions and answers tokenised as one tree."""

    def __init__(self, name: str, device: torch.device) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        has_bf16 = has_gpu_bf16(device) or has_cpu_bf16(device)
        with translate_load_errors(name, _MODEL_DESCRIPTION):
            self.tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self.model: Any = AutoModelForCausalLM.from_pretrained(
                name,
                use_safetensors=True,  # a pickled checkpoint can run code
                trust_remote_code=False,
                dtype=torch.bfloat16 if has_bf16 else torch.float32,
                device_map=device,
            )
        self.model.requires_grad_(False).train(False)
        self._tokens: list[int] = []
        self._parents: list[int] = []  # of each token; -1 where it follows the radar tokens
        # For each answer: a (predicting index, token) pair for each of its tokens.
        self._answers: list[list[tuple[int, int]]] = []
        for field, prompt in PROMPTS.items():
            end = self._append_branch(-1, self.tokenize_text(prompt))[-1]
            for words in list_answer_words(field):
                tokens = self.tokenize_text(words)
                self._answers.append(
                    list(zip([end, *self._append_branch(end, tokens[:-1])], tokens, strict=True))
                )
        self._require_mask_support(name)

    def _require_mask_support(self, name: str) -> None:
        """Raise `ModelError` if the model ignores the mask, as recurrent or convolutional layers do."""
        prefix = self.embed_tokens(self._tokens[:4])[None].float() / self._embedding_scale
        tokens = self._tokens
        last_question = max(index for index, parent in enumerate(self._parents) if parent < 0)
        with translate_load_errors(name, _MODEL_DESCRIPTION):
            *_, before = self.compute_log_likelihoods(prefix).values()
            self._tokens = [tokens[-1]] * last_question + tokens[last_question:]
            *_, after = self.compute_log_likelihoods(prefix).values()
        self._tokens = tokens
        if not torch.allclose(before, after, atol=0.02):
            raise ModelError(
                f"{name} cannot isolate questions in one pass. Choose a model with attention layers only."
            )

    def tokenize_text(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False).input_ids)

    @property
    def answer_lengths(self) -> dict[str, Tensor]:
        return _split_by_field(torch.tensor(list(map(len, self._answers)), device=self.model.device))

    def embed_tokens(self, tokens: list[int]) -> Tensor:
        embedded: Tensor = self.model.get_input_embeddings()(
            torch.tensor(tokens, dtype=torch.long, device=self.model.device)
        )
        return embedded

    def build_prefix_embeddings(self, prefix: Tensor) -> Tensor:
        """Return the BOS embedding, if any, followed by `prefix` at the scale of the word embeddings."""
        bos_tokens = [
            token for token in self.tokenizer("").input_ids[:1] if token == self.tokenizer.bos_token_id
        ]
        radar = (prefix * self._embedding_scale).to(self.model.dtype)
        return torch.cat([self.embed_tokens(bos_tokens).expand(len(prefix), -1, -1), radar], 1)

    def compute_log_likelihoods(self, prefix: Tensor) -> dict[str, Tensor]:
        """Return for each field the (windows, classes) log probability of each whole answer."""
        prefix_embeddings = self.build_prefix_embeddings(prefix)
        device = self.model.device
        prefix_length = prefix_embeddings.shape[1]
        text_mask, depth = self._mask_and_depths
        mask = torch.ones(prefix_length + len(depth), prefix_length + len(depth), dtype=torch.bool).tril()
        mask[prefix_length:, prefix_length:] = text_mask
        indices, tokens, answer_indices = zip(
            *(
                (*step, answer_index)
                for answer_index, answer_steps in enumerate(self._answers)
                for step in answer_steps
            ),
            strict=True,
        )
        unique_indices, inverse_indices = torch.unique(
            torch.tensor(indices, device=device), return_inverse=True
        )
        logits = self.model(
            inputs_embeds=torch.cat(
                [prefix_embeddings, self.embed_tokens(self._tokens).expand(len(prefix), -1, -1)], 1
            ),
            # Additive, since eager attention silently misreads a boolean mask.
            attention_mask=(~mask * torch.finfo(prefix_embeddings.dtype).min)
            .to(prefix_embeddings)
            .expand(len(prefix), 1, -1, -1),
            position_ids=torch.cat([torch.arange(prefix_length), prefix_length + depth])
            .to(device)
            .expand(len(prefix), -1),
            logits_to_keep=prefix_length + unique_indices,
            use_cache=False,
        ).logits
        token_log_probabilities = logits.float().log_softmax(-1)[
            :, inverse_indices, torch.tensor(tokens, device=device)
        ]
        totals = token_log_probabilities.new_zeros(len(prefix), len(self._answers))
        return _split_by_field(
            totals.index_add(1, torch.tensor(answer_indices, device=device), token_log_probabilities)
        )

    def _append_branch(self, parent: int, tokens: list[int]) -> list[int]:
        indices = list(range(len(self._tokens), len(self._tokens) + len(tokens)))
        self._tokens += tokens
        self._parents += [parent, *indices][: len(tokens)]
        return indices

    @cached_property
    def _mask_and_depths(self) -> tuple[Tensor, Tensor]:
        """The attention mask between the text tokens, and each token's number of ancestors."""
        text_mask = torch.eye(len(self._tokens), dtype=torch.bool)
        for index, parent in enumerate(self._parents):
            if parent >= 0:
                text_mask[index] |= text_mask[parent]
        return text_mask, text_mask.sum(1) - 1

    @cached_property
    def _embedding_scale(self) -> float:
        """The factor from an untrained projector's output scale, about 0.25, to that of word embeddings."""
        return 4 * float(self.embed_tokens(self._tokens).float().std())


def _split_by_field(values: Tensor) -> dict[str, Tensor]:
    return dict(
        zip(PROMPTS, torch.split(values, [len(CLASSES[field]) for field in PROMPTS], -1), strict=True)
    )


BackboneLoader = Callable[[str, torch.device], Backbone]  # a job passes one that loads only once
