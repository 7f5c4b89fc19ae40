import numpy as np
import pytest
import torch
from msgspec import structs
from support.radar4d import FAMILIES, save_tiny_language_model

from dopplerlens.core.radar.sweeps import SweepInput
from dopplerlens.core.scenes.ontology import CLASSES
from dopplerlens.core.snapshots.radar_snapshot import WINDOWS, open_radar_snapshot
from dopplerlens.core.utils.errors import ModelError
from dopplerlens.training.radar4d import module as radar4d_module
from dopplerlens.training.radar4d.descriptors import EncodedSweep
from dopplerlens.training.radar4d.inputs import CONTROLS, InputEncoder, build_window_inputs
from dopplerlens.training.radar4d.language import Backbone
from dopplerlens.training.radar4d.losses import Targets, compute_language_loss
from dopplerlens.training.radar4d.model import MAX_PROJECTOR_WEIGHTS, NetworkConfig, Radar4D
from dopplerlens.training.radar4d.module import Radar4DTrainingModule
from dopplerlens.training.radar4d.preparation import ABLATIONS, DETECTOR_PATH, read_radar_recipe
from dopplerlens.training.radar4d.proposals.detector import SweepProposals
from dopplerlens.training.radar4d.recipe import PROMPTS, list_answer_words
from dopplerlens.training.radar4d.rules import RuleBaseline

CPU = torch.device("cpu")
PERIOD_MPS = 3.865182


def create_single_car_inputs(speed_mps, changes=()):
    """Return inputs for a car 20 m ahead, with a peak on its near side, and 63 low-score proposals."""
    history = []
    for step in range(-9, 1):
        ahead_m = 20 + speed_mps * step / 10
        peak = [ahead_m - 2, 0, 0, 10, 15, (speed_mps + PERIOD_MPS / 2) % PERIOD_MPS - PERIOD_MPS / 2]
        centres_m = np.array([[ahead_m, 0, 0], *([60 + index / 10, 14, 0] for index in range(63))])
        priors = np.tile([1, 0, 0, 0, 4.4, 1.8, 1.5, 0, 1], (64, 1))
        arrays = (
            centres_m,
            np.r_[0.9, [0.01] * 63],
            np.ones((64, 8)),
            priors,
            np.ones((6, 8)),
            np.ones((64, 8)),
        )
        sweep = SweepInput(10**6 + step * 10**5, np.zeros((0, 5)), np.array([peak], np.float32))
        history.append(
            EncodedSweep(sweep.radar_peaks, SweepProposals(*(array.astype(np.float32) for array in arrays)))
        )
    return build_window_inputs(history, PERIOD_MPS, changes).select_rows([0])


def test_descriptor_and_rules_recover_velocity_from_wrapped_doppler():
    inputs = create_single_car_inputs(-9)
    actual = {name: float(values[0, 0]) for name, values in inputs.summary_fields.items()}
    expected = {
        "speed_mps": -9,
        "range_rate_mps": -9,
        "doppler_mps": -1.27,
        "doppler_residual_mps": 0,
        "displacement_x_m": -8.1,
        "past_score": 0.9,
    }
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=0.05)
    (answers,) = RuleBaseline().answer(inputs)
    assert list(answers.values()) == [
        "1",
        "front",
        "approaching",
        "high",
        "sedan",
        "fast",
        pytest.approx(-9, abs=0.05),
    ]
    assert abs(create_single_car_inputs(-9, ["repeated"]).summary_fields["speed_mps"][0, 0]) < 2
    assert create_single_car_inputs(-9, ["history"]).steps[0, 0, 1:].abs().sum() == 0
    assert create_single_car_inputs(-9, ["zero_doppler"]).summary_fields["doppler_mps"][0, 0] == 0


@pytest.mark.parametrize(("without", "tokens"), [((), 69), (("kinematic",), 68), (("tokens",), 1)])
def test_the_language_model_gets_69_tokens_weighted_by_equation_4(without, tokens):
    inputs = create_single_car_inputs(5)
    outputs = Radar4D(NetworkConfig(16, 8, 6, 32, without)).eval()(inputs, prefix_count=1)
    assert outputs.prefix.shape == (1, tokens, 32)
    weights = outputs.mover_logit.sigmoid() * inputs.score * (-inputs.centres_m.norm(dim=-1) / 20).exp()
    assert torch.allclose(outputs.weights, weights / weights.sum(), atol=1e-4)


@pytest.mark.parametrize("language_width", [576, 2048, 4096, 8192])
def test_the_projector_stays_within_the_papers_budget(language_width):
    projector = Radar4D(NetworkConfig(256, 8, 6, language_width)).projector
    assert 100_000 < sum(weight.numel() for weight in projector.parameters()) < MAX_PROJECTOR_WEIGHTS


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_pass_matches_unpacked_log_likelihoods(family, tmp_path):
    backbone = Backbone(str(save_tiny_language_model(tmp_path, family)), CPU)
    backbone.model.float()
    prefix = torch.randn(2, 69, 32, requires_grad=True)
    packed = backbone.compute_log_likelihoods(prefix)
    assert backbone.build_prefix_embeddings(prefix).shape[1] == 69 + (family != "qwen2")
    for field in ("risk", "speed_bin"):
        for index, answer_text in enumerate(list_answer_words(field)):
            answer = backbone.tokenize_text(answer_text)
            text = backbone.embed_tokens(backbone.tokenize_text(PROMPTS[field]) + answer[:-1])
            logits = backbone.model(
                inputs_embeds=torch.cat([backbone.build_prefix_embeddings(prefix)[1], text])[None]
            ).logits[0]
            expected = logits[-len(answer) :].log_softmax(-1)[range(len(answer)), answer].sum()
            assert packed[field][1, index].item() == pytest.approx(expected.item(), abs=1e-3)
    packed["risk"].sum().backward()
    assert prefix.grad.any() and all(weight.grad is None for weight in backbone.model.parameters())


def test_a_model_that_ignores_the_mask_is_refused(tmp_path):
    with pytest.raises(ModelError, match="isolate questions"):
        Backbone(str(save_tiny_language_model(tmp_path, "lfm2", layer_types=["conv", "full_attention"])), CPU)


def test_derangement_maps_every_class_to_another_class_text(tiny_llama):
    backbone = Backbone(str(tiny_llama), CPU)
    prefix = torch.randn(1, 3, 32)
    weights = [torch.ones(len(names)) for names in CLASSES.values()]
    sizes = torch.tensor([*map(len, CLASSES.values())])

    def compute_loss(class_index, deranged):
        targets = Targets((class_index % sizes)[None], *[None] * 4)
        return compute_language_loss(backbone, prefix, targets, weights, deranged=deranged).item()

    assert all(
        compute_loss(class_index, True)
        == compute_loss(class_index + 1, False)
        != compute_loss(class_index, False)
        for class_index in range(5)
    )


@pytest.fixture(scope="module")
def snapshot_and_encoder(radar4d_run, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return open_radar_snapshot(radar4d_run / WINDOWS), InputEncoder(
        radar4d_run / DETECTOR_PATH, cache, PERIOD_MPS, CPU
    )


def compute_gradients(snapshot_and_encoder, run, **changes):
    training_module = Radar4DTrainingModule(
        run,
        snapshot_and_encoder[0],
        structs.replace(read_radar_recipe(run), **changes),
        snapshot_and_encoder[1],
    )
    network = training_module.build_model()
    training_module.compute_loss(
        network, training_module.sample_batch(np.random.default_rng(0), 4)
    ).backward()
    return {name: weight.grad for name, weight in network.named_parameters()}


def test_only_language_objective_gives_projector_gradients(snapshot_and_encoder, radar4d_run, monkeypatch):
    for objective in ("aligned", "none"):
        gradients_by_name = compute_gradients(snapshot_and_encoder, radar4d_run, objective=objective)
        assert gradients_by_name["projector.0.weight"].any() == (objective == "aligned")
    monkeypatch.setattr(radar4d_module, "compute_direct_loss", lambda outputs, *_: outputs.prefix.sum())
    with pytest.raises(RuntimeError, match="projector has a gradient"):
        compute_gradients(snapshot_and_encoder, radar4d_run, objective="none")


@pytest.mark.parametrize("ablation", ABLATIONS.values())
def test_every_weight_of_an_ablated_model_trains(snapshot_and_encoder, radar4d_run, ablation):
    gradients_by_name = compute_gradients(snapshot_and_encoder, radar4d_run, without=(ablation,))
    assert all(gradient is not None and gradient.isfinite().all() for gradient in gradients_by_name.values())


def test_controls_change_input_and_shuffle_stays_within_scene(snapshot_and_encoder):
    snapshot, encoder = snapshot_and_encoder
    scenes = snapshot.scenes["train"] + snapshot.scenes["val"]
    real_inputs, *controls = (encoder.build_inputs(scenes, (), control) for control in CONTROLS)
    for control_inputs in controls:
        assert (
            control_inputs.summary.isfinite().all()
            and (control_inputs.summary != real_inputs.summary).flatten(1).any(1).all()
        )
    source_indices = (controls[1].summary[:, None] == real_inputs.summary).flatten(2).all(2).int().argmax(1)
    assert sorted(source_indices[:4].tolist()) == [0, 1, 2, 3] and not controls[0].summary.any()
