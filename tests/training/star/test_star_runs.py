import json
import multiprocessing

import numpy as np
import pytest
import torch
from msgspec import structs
from peft import PeftModel
from safetensors.numpy import load_file
from support.data import load_labelled_frame
from support.training import run_jobs_in_process
from transformers import AutoModelForImageTextToText, AutoProcessor

from dopplerlens.core.evaluation.model_card import ModelCard, save_card
from dopplerlens.core.evaluation.scores import read_scores
from dopplerlens.core.evaluation.text import format_comparison
from dopplerlens.core.jobs import control
from dopplerlens.core.jobs.records import LaunchConfig, SlurmConfig
from dopplerlens.core.jobs.reporter import Reporter
from dopplerlens.core.jobs.status import CurveReader
from dopplerlens.core.questions.clip import question_at
from dopplerlens.core.snapshots.pixel_snapshot import open_label_snapshot
from dopplerlens.core.snapshots.splits import Split
from dopplerlens.core.utils.errors import ModelError, UserError
from dopplerlens.training.ablation import run_ablation
from dopplerlens.training.model_kind import merge_base_card
from dopplerlens.training.recipes import load_recipe, read_recipe
from dopplerlens.training.runs import get_model_card, load_network
from dopplerlens.training.star.module import StarTrainingModule
from dopplerlens.training.starting import Training, prepare_training, run_training

CPU_LAUNCH = LaunchConfig("cpu")


def create_tiny_training(base, *changes):
    return Training(
        "star",
        "cpu",
        6,
        changes=(
            f"base={base}",
            "checkpoint_every=3",
            "scored=2",
            "labels=2",
            "validation_clips=2",
            "learning_rate=0.01",
            *changes,
        ),
    )


def train_in_process(project, training, run, reporter=Reporter):
    run_training(prepare_training(project, training, run, CPU_LAUNCH), reporter(run))
    return run


class StopAfterCheckpointReporter(Reporter):
    def is_stop_requested(self):
        return (self._run_directory / "checkpoint.safetensors").exists()


class StopAfterOneStepReporter(Reporter):
    def report_progress_or_stop(self, stage, fraction):
        """Ignore the stop request while the data is prepared."""

    def is_stop_requested(self):
        return True


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_run_loads_in_dopplerlens_transformers_and_peft(project, tiny_model, tmp_path, tuning):
    changes = f"tuning={tuning}", "marker=arrow", "frames=3", "scored=8"
    run = train_in_process(project, create_tiny_training(tiny_model, *changes), tmp_path / "run")
    scores = read_scores(run)
    assert scores.model["unparsed"] == 0 and scores.caveats == ["simulated", "sample"]
    labelled = load_labelled_frame(project, 3)
    question = question_at(labelled.scene_data, "f", labelled.shot, 160, 110, "ground")
    (answer,) = load_network(str(run), "cpu").answer([question])
    assert len(answer.images) == 3 and not answer.untuned and "grid" not in answer.exchanges[0].prompt

    processor = AutoProcessor.from_pretrained(run)
    inputs = processor(
        text=[answer.exchanges[0].prompt], images=[list(answer.images)], return_tensors="pt", do_resize=False
    )

    def compute_moving_probability(model):
        with torch.no_grad():
            probabilities = (
                model(**inputs).logits[0, -1].double().softmax(0)[processor.tokenizer("mMsS").input_ids]
            )
        return float(probabilities[:2].sum() / probabilities.sum())

    base = AutoModelForImageTextToText.from_pretrained(tiny_model)
    assert compute_moving_probability(base) != pytest.approx(answer.moving_probability, abs=1e-3)
    if tuning == "lora":  # a second adapter would be saved without the first
        with pytest.raises(UserError, match="LoRA adapter"):
            train_in_process(project, create_tiny_training(run), tmp_path / "stacked")
    reference_model = (
        PeftModel.from_pretrained(base, run) if tuning == "lora" else type(base).from_pretrained(run)
    )
    assert compute_moving_probability(reference_model) == pytest.approx(answer.moving_probability, abs=1e-3)


def test_a_stopped_run_resumes_to_the_same_adapter_and_saves_no_frozen_weight(
    project, tiny_model, tmp_path, monkeypatch
):
    # A loader process must not change the result, even when fork is not the default (Python 3.14+).
    monkeypatch.setattr(
        multiprocessing.context._default_context, "_actual_context", multiprocessing.get_context("spawn")
    )
    uninterrupted_run = train_in_process(
        project, create_tiny_training(tiny_model, "loaders=1"), tmp_path / "whole"
    )
    run = train_in_process(
        project, create_tiny_training(tiny_model), tmp_path / "run", StopAfterCheckpointReporter
    )
    saved = load_file(run / "checkpoint.safetensors")
    assert saved["loop/step"] == 4 and all("lora" in name or name.startswith("loop/") for name in saved)
    run_training(run, Reporter(run))
    actual, expected = (
        load_file(run_directory / "adapter_model.safetensors") for run_directory in (run, uninterrupted_run)
    )
    assert all(np.array_equal(actual[name], expected[name]) for name in expected)


def test_a_failed_validation_keeps_the_checkpoint(project, tiny_model, tmp_path, monkeypatch):
    def raise_out_of_memory(*_):
        raise MemoryError

    monkeypatch.setattr(StarTrainingModule, "validate_model", raise_out_of_memory)
    with pytest.raises(MemoryError):
        train_in_process(project, create_tiny_training(tiny_model), run := tmp_path / "run")
    assert load_file(run / "checkpoint.safetensors")["loop/step"] == 3

    training_module = StarTrainingModule(
        run, open_label_snapshot(run / "labels"), read_recipe(run), torch.device("cpu")
    )
    with pytest.raises(ModelError, match="do not match the base model"):
        training_module.save_model({"model.renamed.weight": torch.zeros(1)}, 3, torch.device("cpu"))


def test_a_batch_holds_decoded_images_and_tokens_so_that_loaders_do_that_work(project, tiny_model, tmp_path):
    run = prepare_training(project, create_tiny_training(tiny_model), tmp_path / "run", CPU_LAUNCH)
    module = StarTrainingModule(
        run, open_label_snapshot(run / "labels"), read_recipe(run), torch.device("cpu")
    )
    network = module.build_model()
    batch = module.sample_batch(np.random.default_rng(0), 1)
    module._prompt_builder.tokenizer = module._prompt_builder.render_image = None
    assert module.compute_loss(network, batch).isfinite()


def test_two_sharded_processes_match_one_process_and_share_its_checkpoints(project, tiny_model, tmp_path):
    training = create_tiny_training(tiny_model, "tuning=full", "accumulate=2")
    single_process_run = train_in_process(project, training, tmp_path / "alone", StopAfterOneStepReporter)
    first_checkpoint = (single_process_run / "checkpoint.safetensors").read_bytes()
    run_training(single_process_run, Reporter(single_process_run))
    training = create_tiny_training(tiny_model, "tuning=full", "parallel=fsdp", "checkpointing=true")
    run = prepare_training(project, training, tmp_path / "sharded", LaunchConfig("cpu", 2))
    (run / "checkpoint.safetensors").write_bytes(first_checkpoint)
    assert control.run_in_foreground(run).state == "finished", (run / "log.txt").read_text()
    actual, expected = (
        CurveReader(run_directory).read_curves()["val_loss"] for run_directory in (run, single_process_run)
    )
    assert np.array(actual) == pytest.approx(np.array(expected)[:, 1:], rel=0.01)

    # No process gathered the checkpoint: each wrote half of the rows. One process can restore them all.
    assert all(name.startswith("loop/") for name in load_file(run / "checkpoint.safetensors"))
    sharded_weights = load_file(run / "model.safetensors")
    for rank in (0, 1):
        shard = load_file(run / f"checkpoint-6/rank{rank}-0.safetensors")
        assert shard["exp_avg/model.model.language_model.norm.weight"].shape == (16,)
    run_training(run, Reporter(run))
    np.testing.assert_equal(load_file(run / "model.safetensors"), sharded_weights)


@run_jobs_in_process()
def test_an_ablation_tabulates_its_runs_beside_the_baselines(project, tiny_model, tmp_path):
    with pytest.raises(UserError, match="circle"):
        run_ablation(
            project, create_tiny_training(tiny_model), ["marker=circle"], tmp_path / "study", CPU_LAUNCH
        )
    assert not (tmp_path / "study").exists()
    changes = ["source=boxes"]
    scores = run_ablation(
        project,
        create_tiny_training(tiny_model, "tasks=motion+radial"),
        changes,
        tmp_path / "study",
        CPU_LAUNCH,
    )
    assert (
        json.loads((tmp_path / "study/1-source-boxes/labels/manifest.json").read_text())["source"] == "boxes"
    )
    assert [line.split()[0] for line in format_comparison(scores)[-4:]] == [
        "as",
        "source=boxes",
        "static",
        "static_world",
    ]
    for path in (tmp_path / "study").glob("*/job.json"):  # release 88f3be8 omitted the default options
        path.write_text(path.read_text().replace(" --filter default --radar facing --also none", ""))
    assert (
        run_ablation(
            project,
            create_tiny_training(tiny_model, "tasks=motion+radial"),
            changes,
            tmp_path / "study",
            CPU_LAUNCH,
        )
        == scores
    )
    with pytest.raises(UserError, match="another recipe"):
        run_ablation(project, create_tiny_training(tiny_model), changes, tmp_path / "study", CPU_LAUNCH)


def test_run_inherits_base_training_scenes_and_cannot_hold_them_out(project, tmp_path):
    (train,), (val,) = (project.scenes([split]) for split in ("train", "val"))
    save_card(
        base := tmp_path / "base", ModelCard(kind="star", trained_on=("other", train.id), simulated=True)
    )
    queued = prepare_training(project, create_tiny_training(base), tmp_path / "queued", CPU_LAUNCH)
    assert get_model_card(str(queued)).trained_on == (train.id, "other")
    assert merge_base_card(ModelCard(kind="star"), base).simulated
    split = Split(train=(val.name,))
    with pytest.raises(UserError, match=f"trained on {train.name}"):
        prepare_training(
            project,
            structs.replace(create_tiny_training(base), split=split),
            tmp_path / "refused",
            CPU_LAUNCH,
        )


def test_default_recipe_depends_on_device_and_paper_holds_out_mini_scenes():
    from nuscenes.utils import splits

    assert load_recipe("star", launch=CPU_LAUNCH) == load_recipe("star", "cpu")
    assert load_recipe("star", launch=LaunchConfig(slurm=SlurmConfig(gpus=1))) == load_recipe("star", "lora")
    held_out = Training("star").resolve_split(load_recipe("star", "paper")).val
    assert sorted(held_out) == sorted(splits.mini_train + splits.mini_val)
