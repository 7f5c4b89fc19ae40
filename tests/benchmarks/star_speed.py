"""Time queries and training steps on four-frame clips, against the same model in transformers."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from accelerate.utils import send_to_device
from support.star import SMOLVLM, compute_reference_logits

from dopplerlens.core.questions.prompts import TASKS, PromptConfig
from dopplerlens.core.snapshots.pixel_snapshot import open_label_snapshot
from dopplerlens.training.devices import select_device
from dopplerlens.training.star.examples import ExampleSampler
from dopplerlens.training.star.inference import PrefixTreeModel
from dopplerlens.training.star.model import TreeNetwork, load_processor, load_weights
from dopplerlens.training.star.module import add_examples, configure_tuning
from dopplerlens.training.star.prompts import PromptBuilder
from dopplerlens.training.star.recipe import StarRecipe

LABELS_PER_CLIP = {"both": 8, "coordinates": 24}  # Per training step, by marker.


def measure_call(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def time_clicks(model, prompt_builders, sampler, samples):
    first_questions, second_questions = (
        [
            example.question
            for example in sampler.build_examples(sample, range(4))
            if example.task == "ego_speed"
        ]
        for sample in samples[:2]
    )

    def generate_response(task):  # Seven tokens: a signed number and the end token.
        prompt = prompt_builders["both"].build_task_prompt(first_questions[0], task)
        inputs = prompt_builders["both"].build_model_inputs([prompt]).to(model.device)
        model.generate(**inputs, max_new_tokens=7, do_sample=False)

    if torch.cuda.is_available():
        generate_response("motion")
    baseline_s = sum(measure_call(generate_response, task) for task in TASKS)
    print(f"three baseline generate calls: {baseline_s:.2f} s")
    for marker, prompt_builder in prompt_builders.items():
        tree_model = PrefixTreeModel("m", model, prompt_builder, None)
        times_s = {
            "first click, unprepared": measure_call(tree_model.answer, first_questions[:1]),
            "click, prepared": np.median(
                [measure_call(tree_model.answer, [question]) for question in first_questions[1:]]
            ),
            "first click on the next frame, unprepared": measure_call(
                tree_model.answer, second_questions[:1]
            ),
        }
        for name, seconds in times_s.items():
            print(f"{marker}: {name}: {seconds:.2f} s, {baseline_s / seconds:.1f}x", flush=True)


def time_training(model, prompt_builders, sampler, samples):
    configure_tuning(model, StarRecipe())
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-5)

    def step_optimizer(logits, tokens):
        torch.nn.functional.cross_entropy(logits, torch.tensor(tokens, device=model.device)).backward()
        optimizer.step()
        optimizer.zero_grad()

    def run_baseline_step(example):
        step_optimizer(
            compute_reference_logits(model, prompt_builders["both"], example),
            prompt_builders["both"].tokenize_reply(example.answer),
        )

    def run_packed_step(network, prompt_builder, examples):
        tree = network.create_tree()
        nodes, tokens = zip(*add_examples(tree, prompt_builder, examples), strict=True)
        step_optimizer(network(send_to_device(network.pack_tree(tree, nodes), model.device)), tokens)

    baseline_s = np.median(
        [measure_call(run_baseline_step, example) for example in sampler.build_examples(samples[0], [0])]
    )
    print(f"one question per sample: {1 / baseline_s:.3f} questions/s")
    for marker, prompt_builder in prompt_builders.items():
        network = TreeNetwork(model, prompt_builder)
        for name, sample in zip(("no frame encoded", "the next clip"), samples, strict=False):
            examples = sampler.build_examples(sample, range(LABELS_PER_CLIP[marker]))
            # Without an arrow, the ego-speed question is identical for every label.
            question_count = len(
                {
                    (prompt_builder.build_task_prompt(example.question, example.task), example.answer)
                    for example in examples
                }
            )
            rate = question_count / measure_call(run_packed_step, network, prompt_builder, examples)
            print(
                f"{marker}, {name}: {question_count} questions, {rate:.2f} questions/s, "
                f"{rate * baseline_s:.1f}x",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="Any run directory, for its labels")
    parser.add_argument("--model", default=SMOLVLM)
    parser.add_argument("--only", choices=("clicks", "training"))
    options = parser.parse_args()
    snapshot = open_label_snapshot(options.run / "labels")
    processor = load_processor(options.model)
    samples = [
        sample
        for sample in snapshot.get_samples("train")
        if len(sample.clip) == 4 and len(snapshot.get_row_range(sample)) >= max(LABELS_PER_CLIP.values())
    ]
    prompt_builders = {
        marker: PromptBuilder(processor, PromptConfig(4, marker)) for marker in LABELS_PER_CLIP
    }
    arguments = (
        load_weights(options.model, select_device()),
        prompt_builders,
        ExampleSampler(snapshot, "train", TASKS, 2),
        samples,
    )
    for name, benchmark in {"clicks": time_clicks, "training": time_training}.items():
        if options.only in (None, name):
            benchmark(*arguments)
