"""Check each model on a GPU against the CPU, and time the segmenter and Qwen3-VL-4B against transformers.

    PYTHONPATH=tests python tests/benchmarks/gpu.py DATA [--size tiny]

If DATA does not exist, simulated scenes are written there, which needs Open3D. Everything else runs on
Python 3.12 without Qt, Open3D or a network. The weights are random, so this measures no accuracy.
Without a GPU, `--size tiny` runs the same code on the CPU.
"""

import argparse
import gc
import json
import os
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
import transformers
from accelerate.state import AcceleratorState
from accelerate.utils import send_to_device
from peft import LoraConfig, PeftModel, get_peft_model
from support.device_comparison import MODEL_KINDS, compare_with_cpu
from support.qwen_4b import SIZES, save_random_qwen
from support.star import compute_reference_logits
from support.tiny_segmenter import PlainSegmenter, save_full_size_segmenter, save_tiny_segmenter
from torch.nn import functional
from torch.utils.data import DataLoader

from dopplerlens.core import open_project
from dopplerlens.core.datasets.sensor_files import read_image
from dopplerlens.core.jobs.records import LaunchConfig
from dopplerlens.core.jobs.reporter import Reporter
from dopplerlens.core.questions.prompts import TASKS, format_prompt
from dopplerlens.core.snapshots.pixel_snapshot import SNAPSHOT_DIRECTORY, open_label_snapshot
from dopplerlens.training.camera.detector import Detector
from dopplerlens.training.camera.mask_predictor import MaskPredictor
from dopplerlens.training.devices import create_accelerator, select_device
from dopplerlens.training.loop import run_training_loop
from dopplerlens.training.recipes import read_recipe
from dopplerlens.training.star import model as star_model
from dopplerlens.training.star.decoding import IncrementalDecoder
from dopplerlens.training.star.examples import ExampleSampler
from dopplerlens.training.star.inference import load_language_model
from dopplerlens.training.star.model import TreeNetwork, load_weights
from dopplerlens.training.star.module import StarTrainingModule, add_examples, create_prompt_builder
from dopplerlens.training.starting import Training, prepare_training

DEVICE = select_device()
HAS_CUDA = DEVICE.type == "cuda"
STEPS = 14
WARM_UP_STEPS = 2
BASELINE_STEPS = 24


def read_clock():
    if HAS_CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def time_call(function, *arguments):
    start_s = read_clock()
    function(*arguments)
    return read_clock() - start_s


def free_memory():
    gc.collect()
    if HAS_CUDA:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


@contextmanager
def monitor_device():
    """Yield a function that returns the peak memory, and the mean utilisation between two `time.time()`s."""
    free_memory()
    if not HAS_CUDA:
        yield lambda *_: {}
        return
    query = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms=100"]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(query, stdout=log) as process:
        start_s = time.time()

        def summarize_usage(first_s, last_s):
            samples = np.array(os.pread(log.fileno(), 2**20, 0).split(), float)
            times_s = np.linspace(start_s, time.time(), len(samples))
            return {
                "utilisation_percent": samples[(times_s > first_s) & (times_s < last_s)].mean(),
                "peak_reserved_gb": torch.cuda.max_memory_reserved() / 1e9,
            }

        try:
            yield summarize_usage
        finally:
            process.terminate()


class StepTimer(Reporter):
    """Records the end time of each step and the cumulative question count."""

    def __init__(self, run, training_module):
        super().__init__(run)
        self.end_times_s = []
        self.question_totals = []
        self._question_count = 0
        original_loss = training_module.compute_loss

        def count_questions(network, batch):
            self._question_count += batch.question_count
            return original_loss(network, batch)

        training_module.compute_loss = count_questions

    def report_progress(self, stage, done):
        if stage == "Training":
            read_clock()
            self.end_times_s.append(time.time())
            self.question_totals.append(self._question_count)


def time_training(run):
    """Time Dopplerlens' training loop, except the last step, which saves a checkpoint and validates."""
    recipe = read_recipe(run)
    snapshot = open_label_snapshot(run / SNAPSHOT_DIRECTORY)
    training_module = StarTrainingModule(run, snapshot, recipe, DEVICE)
    timer = StepTimer(run, training_module)
    first_index = WARM_UP_STEPS - 1
    with monitor_device() as summarize_usage:
        trained = run_training_loop(
            run, training_module, recipe, create_accelerator(DEVICE.type, recipe), timer
        )
        usage = summarize_usage(timer.end_times_s[first_index], timer.end_times_s[-2])
    AcceleratorState._reset_state(True)
    training_module.save_model(trained.weights, trained.steps, DEVICE)
    elapsed_s = timer.end_times_s[-2] - timer.end_times_s[first_index]
    return usage | {
        "step_s": elapsed_s / (STEPS - 1 - WARM_UP_STEPS),
        "questions_per_s": (timer.question_totals[-2] - timer.question_totals[first_index]) / elapsed_s,
    }


def time_baseline_training(recipe, prompt_builder, sampler, checkpointing, batch_size):
    """Train the same adapters with transformers and peft: one question per sample, and loader processes."""
    model = load_weights(recipe.base, DEVICE)
    if checkpointing:
        model.activation_checkpointing_enable()
    config = LoraConfig(r=recipe.rank, lora_alpha=2 * recipe.rank, target_modules=r".*language_model.*_proj")
    model = get_peft_model(model, config).train()
    optimizer = torch.optim.AdamW(
        [weight for weight in model.parameters() if weight.requires_grad], 1e-5, fused=True
    )
    rng = np.random.default_rng(0)
    prompt_builder.tokenizer.padding_side = "left"
    prompt_builder.tokenizer.pad_token_id = prompt_builder.end_id
    examples = [example for _ in range(50) for example in sampler.sample_examples(rng)]

    def collate_batch(batch):
        prompts = [prompt_builder.build_task_prompt(example.question, example.task) for example in batch]
        texts = [prompt.text + example.answer for prompt, example in zip(prompts, batch, strict=True)]
        images = [[*map(prompt_builder.render_image, prompt.image_inputs)] for prompt in prompts]
        inputs = prompt_builder.processor(
            text=texts, images=images, padding=True, do_resize=False, return_tensors="pt"
        )
        labels = torch.full((len(batch), 8), -100)
        for row, example in zip(labels, batch, strict=True):
            tokens = prompt_builder.tokenize_reply(example.answer)
            row[-len(tokens) :] = torch.tensor(tokens)
        return dict(inputs), labels

    loader = DataLoader(
        list(islice(cycle(examples), (BASELINE_STEPS + WARM_UP_STEPS) * batch_size)),
        batch_size,
        collate_fn=collate_batch,
        num_workers=min(8, os.cpu_count()),
        multiprocessing_context="fork",
        pin_memory=HAS_CUDA,
    )
    end_times_s = []
    with monitor_device() as summarize_usage:
        for inputs, labels in loader:
            inputs = {name: tensor.to(DEVICE, non_blocking=True) for name, tensor in inputs.items()}
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=HAS_CUDA):
                logits = model(**inputs, logits_to_keep=labels.shape[1], use_cache=False).logits
            functional.cross_entropy(logits.flatten(0, 1).float(), labels.to(DEVICE).flatten()).backward()
            if len(end_times_s) % recipe.accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
            end_times_s.append(time.time())
        read_clock()
        first_s = end_times_s[WARM_UP_STEPS - 1]
        last_s = time.time()
        return summarize_usage(first_s, last_s) | {
            "questions_per_s": BASELINE_STEPS * batch_size / (last_s - first_s)
        }


def time_clicks(run, recipe, prompt_builder, clips):
    """Time queries to the trained adapter against a `generate` baseline.

    The baseline uses the merged adapter, and generates responses of the same lengths.
    """
    model = load_language_model(str(run), DEVICE.type)
    first_s = time_call(model.answer, clips[0][:1])
    prepare_s = []
    click_s = []
    reply_lengths = []
    for questions in clips[1:]:
        prepare_s.append(time_call(model.prefetch_clip, questions[0].clip, "ground"))
        for question in questions:
            start_s = read_clock()
            (answer,) = model.answer([question])
            click_s.append(read_clock() - start_s)
            reply_lengths.append(
                [len(prompt_builder.tokenize_reply(exchange.reply)) for exchange in answer.exchanges]
            )
    del model
    baseline_model = PeftModel.from_pretrained(load_weights(recipe.base, DEVICE), run).merge_and_unload()

    def generate_replies(question, lengths):
        for task, length in zip(TASKS, lengths, strict=True):
            inputs = prompt_builder.build_model_inputs([prompt_builder.build_task_prompt(question, task)]).to(
                DEVICE
            )
            baseline_model.generate(**inputs, min_new_tokens=length, max_new_tokens=length, do_sample=False)

    # The second pass is timed, so that no kernel is selected or planned for a new shape.
    arguments = list(zip(clips[1], reply_lengths, strict=False)) * 2
    baseline_s = [time_call(generate_replies, *call_arguments) for call_arguments in arguments][
        len(clips[1]) :
    ]
    return {
        "first_click_ms": 1e3 * first_s,
        "prepare_ms": 1e3 * np.median(prepare_s),
        "prepared_click_ms": 1e3 * np.median(click_s),
        "prepared_click_p90_ms": 1e3 * np.quantile(click_s, 0.9),
        "plain_generate_ms": 1e3 * np.median(baseline_s),
        "ratio": np.median(baseline_s) / np.median(click_s),
    }


@torch.inference_mode()
def compare_logits(run, recipe, prompt_builder, examples):
    """Return each path's relative error against unmodified transformers in fp32."""

    def compute_baseline_logits(dtype):
        model = PeftModel.from_pretrained(load_weights(recipe.base, DEVICE, dtype), run)
        return torch.cat([compute_reference_logits(model, prompt_builder, example) for example in examples])

    expected = compute_baseline_logits(torch.float32)
    actual = {"plain": compute_baseline_logits(None)}
    network = TreeNetwork(load_weights(str(run), DEVICE), prompt_builder).eval()
    tree = network.create_tree()
    nodes = [node for example in examples for node, _ in add_examples(tree, prompt_builder, [example])]
    packed = network.pack_tree(tree, nodes, has_flash_attention=HAS_CUDA)
    actual["packed"] = network(send_to_device(packed, DEVICE))
    decoder = IncrementalDecoder(network)
    rows = []
    for example in examples:
        decoder.truncate_tree(0)
        prompt = prompt_builder.build_task_prompt(example.question, example.task)
        items = prompt_builder.tokenize_prompt(prompt)
        decoder.tree.add_path(
            items[: items.index(prompt.image_inputs[-1])]
        )  # The prefix that is cached before a click.
        decoder.compute_logits([])
        node = decoder.tree.add_path(items)
        for token in prompt_builder.tokenize_reply(example.answer):
            rows.append(decoder.compute_logits([node]))
            node = decoder.tree.add_path([token], node)
    actual["cached"] = torch.cat(rows)
    return {name: float((logits - expected).norm() / expected.norm()) for name, logits in actual.items()}


def benchmark_qwen(project, directory, size, parts):
    star_model.MAX_CACHE_BYTES = 0  # as on a dataset whose frames seldom repeat
    changes = f"base={directory / 'base'}", "validation_clips=1", *["longest_side_px=128"] * (size == "tiny")
    training = Training("star", "lora", STEPS, changes=changes)
    run = prepare_training(project, training, directory / "run", LaunchConfig(DEVICE.type))
    recipe = read_recipe(run)
    snapshot = open_label_snapshot(run / SNAPSHOT_DIRECTORY)
    samples = [
        sample
        for sample in snapshot.get_samples("train")
        if len(sample.clip) == 4 and len(snapshot.get_row_range(sample)) > 5
    ]
    texts = [format_prompt(task, samples[0].clip, 0, 0, "ground") for task in TASKS]
    yield "parameters", {"count": save_random_qwen(directory / "base", size, texts, DEVICE)}
    prompt_builder = create_prompt_builder(recipe)
    sampler = ExampleSampler(snapshot, "train", TASKS, recipe.labels)
    yield "training", time_training(run)
    if "plain" in parts:
        for checkpointing, batch_size in ((True, 1), (True, 4), (False, 1)):
            name = f"plain training, checkpointing={checkpointing}, batch_size={batch_size}"
            yield name, time_baseline_training(recipe, prompt_builder, sampler, checkpointing, batch_size)
    if "clicks" in parts:
        free_memory()
        clips = [
            [
                example.question
                for example in sampler.build_examples(sample, range(6))
                if example.task == "ego_speed"
            ]
            for sample in samples
        ]
        yield "clicks", time_clicks(run, recipe, prompt_builder, clips[:5])
    if "logits" in parts:
        free_memory()
        yield (
            "logit errors",
            compare_logits(run, recipe, prompt_builder, sampler.build_examples(samples[0], range(2))),
        )


@torch.inference_mode()
def benchmark_segmenter(project, directory, size):
    """Time batches against the plain calls, and compare mask logits with the CPU's.

    Random weights detect nothing real, so both sides decode the same 3 near and 17 distant boxes per image.
    """
    models = (save_tiny_segmenter if size == "tiny" else save_full_size_segmenter)(directory)
    frames = next(project.dataset.drives(project.dataset.scenes)).frames[:8]
    images = [read_image(frame.camera_records[project.dataset.cameras[0]]) for frame in frames]
    rng = np.random.default_rng(0)
    half_sizes = np.concatenate([rng.uniform(0.06, 0.1, (3, 2)), rng.uniform(0.005, 0.03, (17, 2))])
    centres = rng.uniform((0.1, 0.5), (0.9, 0.55), (20, 2))
    boxes_px = np.hstack([centres - half_sizes, centres + half_sizes]) * np.tile(images[0].shape[1::-1], 2)
    detector, predictor = Detector(models.detector, DEVICE), MaskPredictor(models.segmenter, DEVICE)
    plain = PlainSegmenter(models, DEVICE)

    def segment_batch():
        detector.detect_objects(images)
        return predictor.predict_masks(images, [boxes_px] * len(images))

    def segment_plainly():
        for image in images:
            plain.detect_boxes(image)
            plain.predict_masks(image, boxes_px)

    # The second pass is timed, after kernels are selected.
    batched_s, plain_s = ([time_call(call) for _ in range(2)][1] for call in (segment_batch, segment_plainly))
    (cpu_logits,) = MaskPredictor(models.segmenter, torch.device("cpu")).predict_masks(images[:1], [boxes_px])
    expected, actual = (
        np.concatenate([logits.values.ravel() for logits in results])
        for results in (cpu_logits, segment_batch()[0])
    )
    return {
        "frames_per_s": len(images) / batched_s,
        "plain_frames_per_s": len(images) / plain_s,
        "ratio": plain_s / batched_s,
        "logit_error": np.linalg.norm(actual - expected) / np.linalg.norm(expected),
    }


def check_model(data, directory, kind):
    torch.set_num_threads(max(os.cpu_count() // len(MODEL_KINDS), 1))
    return compare_with_cpu(open_project(data, directory / "project"), kind, directory, DEVICE.type)


def print_result(name, values):
    print(f"{name}: {json.dumps({key: float(f'{value:.4g}') for key, value in values.items()})}", flush=True)


def main():
    parts = ("models", "segmenter", "training", "plain", "clicks", "logits")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--size", choices=SIZES, default="4b")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    start_s = time.time()
    if not arguments.data.exists():
        from dopplerlens.core.simulator import simulate_nuscenes

        simulate_nuscenes(arguments.data, scenes=2, seed=0, seconds=6, image_width=1600)
    name = torch.cuda.get_device_name() if HAS_CUDA else "CPU"
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["DOPPLERLENS_HOME"] = temporary_directory
        directory = Path(temporary_directory)
        if "models" in arguments.parts:
            with ProcessPoolExecutor(len(MODEL_KINDS), get_context("spawn")) as pool:
                futures = {
                    kind: pool.submit(check_model, arguments.data, directory / kind, kind)
                    for kind in MODEL_KINDS
                }
                for kind, future in futures.items():
                    print_result(f"{kind} against the CPU", future.result())
        if "segmenter" in arguments.parts:
            print_result(
                "segmenter", benchmark_segmenter(open_project(arguments.data), directory, arguments.size)
            )
        if set(arguments.parts) - {"models", "segmenter"}:
            project = open_project(arguments.data)
            for result in benchmark_qwen(project, directory, arguments.size, arguments.parts):
                print_result(*result)
    print(f"Finished in {time.time() - start_s:.0f} s")


if __name__ == "__main__":
    main()
