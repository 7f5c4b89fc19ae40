"""Load a vision-language model and answer questions, computing a clip's shared prefix once if it can."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from inspect import signature
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.evaluation import tad
from dopplerlens.core.evaluation.model_card import ModelCard, find_card
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.jobs.records import Device
from dopplerlens.core.questions.prompts import (
    PromptConfig,
    Task,
    find_prompt_config,
    parse_motion_response,
    parse_speed_response,
)
from dopplerlens.core.questions.records import TARGET_TEXTS, Answer, PromptResponse, Question
from dopplerlens.training.devices import select_device
from dopplerlens.training.star.decoding import IncrementalDecoder, NumberGrammar, NumberSearch
from dopplerlens.training.star.model import (
    TREE_FAMILIES,
    TreeNetwork,
    has_pixel_coordinates,
    load_processor,
    load_weights,
    read_model_family,
)
from dopplerlens.training.star.prompts import ImageInput, Prompt, PromptBuilder

MAX_FREE_TOKENS = 96
_MAX_REPLY_TOKENS = 16


class GenerativeModel:
    """Answers questions with the `generate` method of any vision-language model."""

    def __init__(self, name: str, model: Any, prompt_builder: PromptBuilder, card: ModelCard | None) -> None:
        self._name = name
        self._model = model
        self._prompt_builder = prompt_builder
        self._card = card
        self._cached_features: tuple[object, Any] = (None, None)  # the last prompt's images and features

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        answers = []
        for question in questions:
            answer = self._answer_question(
                structs.replace(question, target=self._resolve_target(question.target))
            )
            if (target := self._resolve_target(question.target)) != question.target:
                note = f"It was trained on velocity {TARGET_TEXTS[target]} only. {answer.note}"
                answer = structs.replace(answer, radial_interval_mps=None, note=note.strip())
            answers.append(answer)
        return answers

    def prefetch_clip(self, clip: Sequence[CameraRecord], target: VelocityFrame) -> None:
        """Do nothing: this class has no prefix cache."""

    def generate_pixel_response(self, question: Question, text: str) -> PromptResponse:
        """Generate a reply to the free-form `text` about the clip of `question`, with its pixel marked."""
        prompt = self._prompt_builder.build_text_prompt(
            self._prompt_builder.list_image_inputs(question), text
        )
        return PromptResponse(prompt.text, self._generate_text(prompt).strip())

    def generate_video_response(self, camera_records: Sequence[CameraRecord], text: str) -> PromptResponse:
        """Generate a reply to `text` about `camera_records`, with the layout and limits of TAD's prompts."""
        image_inputs = [
            self._prompt_builder.create_image_input(camera_record, pixel_range=tad.IMAGE_PIXEL_RANGE)
            for camera_record in camera_records
        ]
        prompt = self._prompt_builder.build_text_prompt(image_inputs, text, numbered=True)
        return PromptResponse(prompt.text, self._generate_text(prompt, tad.MAX_RESPONSE_TOKENS))

    def _resolve_target(self, requested_target: VelocityFrame) -> VelocityFrame:
        return self._card.target if self._card else requested_target

    def _answer_question(self, question: Question) -> Answer:
        prompts = {
            task: self._prompt_builder.build_task_prompt(question, task)
            for task in self._prompt_builder.prompt_config.tasks
        }
        exchanges = {
            task: PromptResponse(prompt.text, self._generate_text(prompt, _MAX_REPLY_TOKENS))
            for task, prompt in prompts.items()
        }
        return self._parse_replies(question, exchanges)

    @torch.inference_mode()
    def _generate_text(self, prompt: Prompt, max_tokens: int = MAX_FREE_TOKENS) -> str:
        inputs = dict(
            self._prompt_builder.build_model_inputs([prompt]).to(self._model.device, self._model.dtype)
        )
        if "mm_encoder_outputs" in signature(self._model.forward).parameters:
            # Encoding is most of the work, and a click's questions share it.
            if self._cached_features[0] != prompt.image_inputs:
                encode = self._model.base_model.get_image_features
                vision_inputs = {key: inputs[key] for key in signature(encode).parameters if key in inputs}
                self._cached_features = prompt.image_inputs, encode(**vision_inputs, return_dict=True)
            inputs = {key: value for key, value in inputs.items() if not key.startswith("pixel_")}
            inputs["mm_encoder_outputs"] = {"image": copy(self._cached_features[1])}
        tokens = self._model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        return str(
            self._prompt_builder.tokenizer.decode(
                tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
            )
        )

    def _parse_replies(self, question: Question, exchanges: Mapping[Task, PromptResponse]) -> Answer:
        replies = {task: exchange.reply for task, exchange in exchanges.items()}
        card = self._card
        radial_mps = parse_speed_response(replies.get("radial", ""))
        caveats = {
            "Not trained on radar labels: expect guesses.": card is None,
            "Trained on simulated drives.": card is not None and card.simulated,
            "No earlier image exists, so it saw no motion.": len(question.clip) < 2,
        }
        return Answer(
            model=self._name,
            motion=parse_motion_response(replies.get("motion", "")),
            radial_ground_mps=radial_mps if question.target == "ground" else None,
            radial_relative_mps=radial_mps if question.target == "relative" else None,
            ego_speed_mps=parse_speed_response(replies.get("ego_speed", "")),
            untuned=card is None,
            note=" ".join(text for text, applies in caveats.items() if applies),
            exchanges=tuple(exchanges.values()),
            images=tuple(
                map(self._prompt_builder.render_image, self._prompt_builder.list_image_inputs(question))
            ),
        )


class PrefixTreeModel(GenerativeModel):
    """Answers questions on a prefix tree, with a cached prefix and constrained decoding."""

    def __init__(self, name: str, model: Any, prompt_builder: PromptBuilder, card: ModelCard | None) -> None:
        super().__init__(name, model, prompt_builder, card)
        self._decoder = IncrementalDecoder(TreeNetwork(model, prompt_builder).eval())
        self._tree = self._decoder.tree
        self._grammar = NumberGrammar(prompt_builder.tokenizer, prompt_builder.reply_prefix)
        # An untuned model prefers to start with a capital. These follow the grammar's tokens in the logits.
        words = ("moving", "Moving", "stationary", "Stationary")
        motion_tokens = [prompt_builder.tokenize_reply(word)[0] for word in words]
        self._reply_tokens = torch.tensor(self._grammar.tokens + motion_tokens, device=model.device)
        self._prefix_key: object = None

    @torch.inference_mode()
    def prefetch_clip(self, clip: Sequence[CameraRecord], target: VelocityFrame) -> None:
        """Compute and cache the prompt prefix that all questions about `clip` share."""
        camera = clip[-1].camera
        prompt_builder = self._prompt_builder
        # The prompts of two distant pixels have in common exactly the prefix that no pixel changes.
        corners = [
            Question("", u, v, tuple(clip), self._resolve_target(target))
            for u, v in ((0, 0), (camera.width, 0))
        ]
        prefix_key = (prompt_builder.list_image_inputs(corners[0]), corners[0].target)
        if prefix_key != self._prefix_key:
            self._prefix_key = None
            self._decoder.truncate_tree(0)
            for task in prompt_builder.prompt_config.tasks:
                # Exclude the last token, whose logits an answer needs.
                first_items, second_items = (
                    prompt_builder.tokenize_prompt(prompt_builder.build_task_prompt(corner, task))[:-1]
                    for corner in corners
                )
                self._tree.add_path(
                    item
                    for item, _ in takewhile(
                        lambda pair: pair[0] == pair[1], zip(first_items, second_items, strict=False)
                    )
                )
            self._decoder.compute_logits([])
            self._prefix_key = prefix_key

    @torch.inference_mode()
    def _answer_question(self, question: Question) -> Answer:
        self.prefetch_clip(question.clip, question.target)
        prompts = {
            task: self._prompt_builder.build_task_prompt(question, task)
            for task in self._prompt_builder.prompt_config.tasks
        }
        with self._use_temporary_nodes():
            nodes = {
                task: self._tree.add_path(self._prompt_builder.tokenize_prompt(prompt))
                for task, prompt in prompts.items()
            }
            probability, searches = self._decode_tasks(nodes)
        replies = {task: search.reply for task, search in searches.items()}
        if probability is not None:
            replies["motion"] = self._prompt_builder.reply_prefix + (
                "moving" if probability > 0.5 else "stationary"
            )
        exchanges = {task: PromptResponse(prompt.text, replies[task]) for task, prompt in prompts.items()}
        intervals = {task: search.compute_interval() for task, search in searches.items()}
        return structs.replace(
            self._parse_replies(question, exchanges),
            moving_probability=None if probability is None else round(probability, 4),
            radial_interval_mps=intervals.get("radial"),
            ego_interval_mps=intervals.get("ego_speed"),
        )

    def _decode_tasks(self, nodes: dict[Task, int]) -> tuple[float | None, dict[Task, NumberSearch]]:
        """Decode all tasks in shared passes. Return the moving probability and each numeric search."""
        searches: dict[Task, NumberSearch] = {
            task: NumberSearch(self._grammar, self._tree, node, signed=task == "radial")
            for task, node in nodes.items()
            if task != "motion"
        }
        probability = None
        motion_nodes = [nodes["motion"]] if "motion" in nodes else []
        while pending_nodes := motion_nodes + [
            node for search in searches.values() for node in search.pending_nodes
        ]:
            logits = iter(self._decoder.compute_logits(pending_nodes)[:, self._reply_tokens].cpu())
            if motion_nodes:
                motion_logits = next(logits)[len(self._grammar.tokens) :].view(2, 2)  # (classes, spellings)
                moving_logit, stationary_logit = motion_logits.logsumexp(1)
                probability = float(torch.sigmoid(moving_logit - stationary_logit))
                motion_nodes = []
            for search in searches.values():
                search.advance_beams(list(islice(logits, len(search.pending_nodes))))
        return probability, searches

    @torch.inference_mode()
    def _generate_text(self, prompt: Prompt, max_tokens: int = MAX_FREE_TOKENS) -> str:
        tokens: list[int] = []
        with self._use_temporary_nodes():
            items: Sequence[int | ImageInput] = self._prompt_builder.tokenize_prompt(prompt)
            node = self._tree.add_path(items)
            while len(tokens) < max_tokens:
                token = int(self._decoder.compute_logits([node]).argmax())
                if token == self._prompt_builder.end_id:
                    break
                tokens.append(token)
                node = self._tree.add_path([token], node)
        return str(self._prompt_builder.tokenizer.decode(tokens, skip_special_tokens=True))

    @contextmanager
    def _use_temporary_nodes(self) -> Iterator[None]:
        """Remove the nodes that the block adds, and keep the prepared prefix."""
        node_count = len(self._tree)
        try:
            yield
        finally:
            self._decoder.truncate_tree(node_count)


def load_language_model(
    name: str, device: Device = "auto", prompt_config: PromptConfig | None = None
) -> GenerativeModel:
    """Load the vision-language model `name`.

    `prompt_config` defaults to the one that a run was trained with, and otherwise to that of exports.
    """
    processor = load_processor(name)
    card = find_card(name)
    prompt_config = prompt_config or find_prompt_config(Path(name))
    prompt_builder = PromptBuilder(
        processor,
        prompt_config or PromptConfig(coordinates="pixels" if has_pixel_coordinates(name) else "grid"),
    )
    model_class = (
        PrefixTreeModel
        if read_model_family(name) in TREE_FAMILIES and prompt_builder.replies_directly
        else GenerativeModel
    )
    return model_class(
        Path(name).resolve().name if card else name,
        load_weights(name, select_device(device)),
        prompt_builder,
        card,
    )
