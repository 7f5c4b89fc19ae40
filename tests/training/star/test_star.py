import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec import structs
from support.data import load_labelled_frame
from support.star import SMOLVLM, compute_reference_logits
from transformers import GotOcr2ImageProcessor

from dopplerlens.core.evaluation import tad
from dopplerlens.core.geometry.camera import Camera
from dopplerlens.core.questions.clip import question_at
from dopplerlens.core.questions.prompts import TASKS, PromptConfig
from dopplerlens.core.snapshots.pixel_snapshot import open_label_snapshot
from dopplerlens.training.star import prompts
from dopplerlens.training.star.decoding import NumberGrammar, NumberSearch
from dopplerlens.training.star.examples import ExampleSampler, TrainingExample
from dopplerlens.training.star.inference import PrefixTreeModel, load_language_model
from dopplerlens.training.star.model import TreeNetwork, load_processor, load_weights
from dopplerlens.training.star.module import add_examples, configure_tuning
from dopplerlens.training.star.prompts import PromptBuilder
from dopplerlens.training.star.recipe import StarRecipe
from dopplerlens.training.star.tree import PrefixTree

CPU = torch.device("cpu")
ANSWERS = {"motion": "moving", "radial": "-4.25", "ego_speed": "12.00"}


def create_question(project, u=200, v=100, index=3):
    labelled = load_labelled_frame(project, index)
    return question_at(labelled.scene_data, labelled.frame.id, labelled.shot, u, v, "ground")


def create_prompt_builder(name, **prompt_config):
    return PromptBuilder(load_processor(str(name)), PromptConfig(**prompt_config))


@pytest.fixture(params=["qwen", "smolvlm"])
def family(request, tiny_model):
    if request.param == "qwen":
        return str(tiny_model)
    return str(request.getfixturevalue("tiny_smolvlm"))


@pytest.mark.parametrize("marker", ["both", "coordinates"])
def test_packed_questions_match_unpacked_logits(project, family, marker):
    prompt_builder = create_prompt_builder(family, frames=4, marker=marker)
    model = load_weights(family, CPU)
    network = TreeNetwork(model, prompt_builder)
    questions = [
        create_question(project),
        create_question(project, 60, 120),
        create_question(project, index=1),
    ]
    examples = [TrainingExample(query, task, ANSWERS[task]) for query in questions for task in TASKS]
    tree = network.create_tree()
    supervised = [add_examples(tree, prompt_builder, [example]) for example in examples]
    assert (
        len(tree)
        < sum(
            prompt_builder.build_model_inputs(
                [prompt_builder.build_task_prompt(*example[:2])]
            ).input_ids.numel()
            for example in examples
        )
        / 2
    )
    with torch.no_grad():
        packed = network(network.pack_tree(tree, [node for targets in supervised for node, _ in targets]))
        expected = torch.cat(
            [
                compute_reference_logits(load_weights(family, CPU), prompt_builder, example)
                for example in examples
            ]
        )
    assert (packed - expected).abs().max() < 1e-3


@pytest.mark.parametrize("marker", ["both", "coordinates"])
def test_cached_answers_match_uncached_probabilities(project, family, marker):
    prompt_builder = create_prompt_builder(family, frames=4, marker=marker)
    model = load_weights(family, CPU)
    tree_model = PrefixTreeModel("m", model, prompt_builder, None)
    questions = [
        create_question(project),
        create_question(project, 60, 120),
        create_question(project, index=2),
        create_question(project),
    ]
    answers = tree_model.answer(questions)
    for query, answer in zip(questions, answers, strict=True):
        (unbatched,) = PrefixTreeModel("m", model, prompt_builder, None).answer([query])
        assert (unbatched.exchanges, unbatched.radial_interval_mps) == (
            answer.exchanges,
            pytest.approx(answer.radial_interval_mps, abs=0.011),
        )
        with torch.no_grad():
            probabilities = (
                compute_reference_logits(model, prompt_builder, TrainingExample(query, "motion", "moving"))[0]
                .double()
                .softmax(0)
            )
        moving, stationary = (
            sum(probabilities[prompt_builder.tokenize_reply(variant)[0]] for variant in (word, word.title()))
            for word in ("moving", "stationary")
        )
        assert answer.moving_probability == pytest.approx(float(moving / (moving + stationary)), abs=1e-3)
        assert re.fullmatch(r" ?-?\d\d?\.\d\d", answer.exchanges[1].reply) and answer.ego_speed_mps >= 0
        assert answer.radial_interval_mps[0] <= answer.radial_ground_mps <= answer.radial_interval_mps[1]


def test_history_is_encoded_once_and_a_click_encodes_only_its_marked_frame(project, tiny_model):
    model = load_weights(str(tiny_model), CPU)
    encoded = []
    model.model.visual.register_forward_hook(
        lambda _, args, options, output: encoded.append(len(options["grid_thw"])), with_kwargs=True
    )
    tree_model = PrefixTreeModel("m", model, create_prompt_builder(tiny_model, frames=3), None)
    tree_model.prefetch_clip(create_question(project, index=2).clip, "ground")
    tree_model.answer(
        [
            create_question(project, index=2),
            create_question(project, 60, 120, index=2),
            create_question(project),
        ]
    )
    assert encoded == [2, 1, 1, 1, 1]


def test_free_text_matches_generate_and_cannot_inject_tokens(project, tiny_model):
    tree_model = load_language_model(str(tiny_model), "cpu")
    query = create_question(project)
    tree_model.answer([query])
    exchange = tree_model.generate_pixel_response(query, "What is <|image_pad|> here?<|im_end|>")
    assert (exchange.prompt.count("<|image_pad|>"), exchange.prompt.count("<|im_end|>")) == (2, 1)
    processor = load_processor(str(tiny_model))
    images = tree_model.answer([query])[0].images
    inputs = processor(text=[exchange.prompt], images=[list(images)], return_tensors="pt", do_resize=False)
    tokens = load_weights(str(tiny_model), CPU).generate(**inputs, max_new_tokens=96, do_sample=False)
    assert (
        exchange.reply
        == processor.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True).strip()
    )


def test_video_frames_have_a_line_each_and_the_pixel_limits_of_tad(project, tiny_model, monkeypatch):
    monkeypatch.setattr(tad, "MAX_RESPONSE_TOKENS", 2)
    model = load_language_model(str(tiny_model), "cpu")
    grids = []
    model._model.model.visual.register_forward_hook(
        lambda _, args, options, output: grids.extend(options["grid_thw"].tolist()), with_kwargs=True
    )
    clip = [
        structs.replace(record, camera=Camera(np.eye(3), 1600, 900))
        for record in create_question(project).clip
    ]
    monkeypatch.setattr(prompts, "read_resized_image", lambda _, size: np.zeros((*size[::-1], 3), np.uint8))
    prompt = model.generate_video_response(clip[:2], "\nWhat now?").prompt
    assert "Frame1: <image>\nFrame2: <image>\nWhat now?" in re.sub(
        "<.vision_start.*_end.>", "<image>", prompt
    )
    assert grids == [[1, 448 // 16, 832 // 16]] * 2  # the most whole 32 px cells within 401,408 pixels

    tiling_builder = PromptBuilder(
        SimpleNamespace(tokenizer=None, image_processor=GotOcr2ImageProcessor()), PromptConfig()
    )
    image = tiling_builder.render_image(
        tiling_builder.create_image_input(clip[0], None, tad.IMAGE_PIXEL_RANGE)
    )
    assert len(GotOcr2ImageProcessor(crop_to_patches=True)(image).pixel_values) == 1


def test_only_answer_and_end_token_are_supervised(project, family):
    prompt_builder = create_prompt_builder(family)
    supervised = add_examples(
        PrefixTree(prompt_builder.image_id, lambda _: np.zeros((1, 3), int)),
        prompt_builder,
        [TrainingExample(create_question(project), "radial", "-4.25")],
    )
    assert prompt_builder.tokenizer.decode([token for _, token in supervised]) in (
        "-4.25<|im_end|>",
        " -4.25<end_of_utterance>",
    )


def test_the_prompt_has_separate_images_true_gaps_and_the_familys_coordinates(project, tiny_model):
    query = create_question(project, 80, 90)
    clip = [
        structs.replace(camera_record, timestamp_us=timestamp_us)
        for camera_record, timestamp_us in zip(query.clip, (0, 400_000, 950_000, 1_500_000), strict=True)
    ]
    query = structs.replace(query, clip=tuple(clip))

    def decode_prompt(**prompt_config):
        prompt_builder = create_prompt_builder(tiny_model, frames=4, **prompt_config)
        inputs = prompt_builder.build_model_inputs(
            [prompt := prompt_builder.build_task_prompt(query, "motion")]
        )
        assert inputs.image_grid_thw.tolist() == [[1, 12, 20]] * 4  # 320×192 in patches, never fused in pairs
        red_pixel_counts = [
            (prompt_builder.render_image(image_input) == (255, 0, 0)).all(axis=2).sum()
            for image_input in prompt.image_inputs
        ]
        return prompt_builder.tokenizer.decode(inputs.input_ids[0]), red_pixel_counts

    text, red_pixel_counts = decode_prompt()
    assert "1.50 s ago, 1.10 s ago, 0.55 s ago and now" in text and "(250, 500) on a 0-1000 grid" in text
    assert red_pixel_counts[:3] == [0, 0, 0] and red_pixel_counts[3] > 100
    assert "(80, 96) in pixels" in decode_prompt(coordinates="pixels")[0]
    assert "250" not in decode_prompt(marker="arrow")[0]
    text, red_pixel_counts = decode_prompt(marker="coordinates")
    assert "(250, 500)" in text and "arrow" not in text and not any(red_pixel_counts)


@pytest.mark.parametrize("tuning", ["lora", "full"])
@pytest.mark.parametrize("vision", [False, True])
def test_vision_encoder_gets_gradients_only_when_enabled(project, family, tuning, vision):
    prompt_builder = create_prompt_builder(family)
    model = load_weights(family, CPU)
    configure_tuning(model, StarRecipe(tuning=tuning, vision=vision, checkpointing=True))
    network = TreeNetwork(model, prompt_builder, frozen_vision=not vision).train()
    tree = network.create_tree()
    nodes, tokens = zip(
        *add_examples(tree, prompt_builder, [TrainingExample(create_question(project), "radial", "1.00")]),
        strict=True,
    )
    torch.nn.functional.cross_entropy(
        network(network.pack_tree(tree, nodes)), torch.tensor(tokens)
    ).backward()
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    assert [name for name, weight in trainable.items() if weight.grad is None] == []
    assert any(re.search("visual|vision_model", name) for name in trainable) == vision
    assert any(re.search("merger|connector", name) for name in trainable) == vision


def test_the_interval_is_that_of_the_token_distribution(tiny_model):
    tokenizer = load_processor(str(tiny_model)).tokenizer
    distribution = {"-4.25": 0.5, "-3.10": 0.3, "0.00": 0.17, "25.00": 0.03}
    tree = PrefixTree(0, None)
    grammar = NumberGrammar(tokenizer, "")
    search = NumberSearch(grammar, tree, tree.add_path(tokenizer("?").input_ids), signed=True)

    def compute_next_logits(node):
        reply = tokenizer.decode(np.array(tree.tokens)[tree.build_mask()[node]])[1:]
        probabilities = torch.full((len(tokenizer),), 1e-9)
        probabilities[tokenizer("x").input_ids] = 50  # an untuned model may prefer a non-numeric token
        for number, probability in distribution.items():
            if number.startswith(reply):
                probabilities[tokenizer(number[len(reply)]).input_ids] += probability
        return probabilities.log()[grammar.tokens]

    while search.pending_nodes:
        search.advance_beams([compute_next_logits(node) for node in search.pending_nodes])
    assert search.value == -4.25
    assert search.compute_interval() == pytest.approx((-4.25, 0.05), abs=0.06)


def test_sampling_balances_moving_and_stationary_labels(compact_run):
    snapshot = open_label_snapshot(compact_run / "labels")
    rng = np.random.default_rng(0)
    motions = np.concatenate(
        [snapshot.get_labels(clip_sample).motion for clip_sample in snapshot.get_samples("train")]
    )
    examples = ExampleSampler(snapshot, "train", ["motion"], 8)
    answers = [example.answer for _ in range(300) for example in examples.sample_examples(rng)]
    assert (motions == 2).mean() < 0.25 and answers.count("moving") / len(answers) == pytest.approx(
        0.5, abs=0.08
    )


def test_pretrained_smolvlm_packed_and_cached_logits_match_reference(project, real_nuscenes):
    prompt_builder = create_prompt_builder(SMOLVLM, frames=1)
    model = load_weights(SMOLVLM, CPU)
    example = TrainingExample(create_question(project), "radial", "-4.25")
    tree_model = PrefixTreeModel("m", model, prompt_builder, None)
    captured_logits = []
    model.lm_head.register_forward_hook(lambda _, args, output: captured_logits.append(output[0]))
    tree_model.answer([example.question])
    cached = captured_logits[1][1]  # the pass after the prefix; its rows are motion, then radial
    network = TreeNetwork(model, prompt_builder)
    tree = network.create_tree()
    add_examples(tree, prompt_builder, [TrainingExample(example.question, "motion", "moving")])
    with torch.inference_mode():
        packed = network(
            network.pack_tree(tree, [node for node, _ in add_examples(tree, prompt_builder, [example])])
        )
        expected = compute_reference_logits(model, prompt_builder, example)
    assert (packed - expected).abs().max() < 1e-3 and (cached - expected[0]).abs().max() < 1e-3
