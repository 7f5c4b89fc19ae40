from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

from dopplerlens.core.snapshots.radar_snapshot import AnnotatedFrame, DetectionTarget
from dopplerlens.core.utils.errors import UserError
from dopplerlens.training.radar4d.proposals.backbone import (
    HEAD_CHANNEL_COUNT,
    ProposalNetwork,
    build_head_targets,
    compute_head_loss,
    decode_head,
    to_box_array,
)
from dopplerlens.training.radar4d.proposals.detector import (
    DetectorConfig,
    build_frozen_detector,
    load_detector,
    select_proposals,
)
from dopplerlens.training.radar4d.proposals.module import (
    ProposalTrainingModule,
    augment_example,
    fit_score_calibration,
    match_centres,
    splice_examples,
)
from dopplerlens.training.radar4d.proposals.sparse import (
    CELL_CENTRES_M,
    HeightCompression,
    SparseConvolution,
    Voxels,
    pack_points,
)
from dopplerlens.training.radar4d.recipe import Radar4DRecipe
from dopplerlens.training.weights import save_tensors

PROPOSALS_FILE = "proposals.safetensors"
CPU = torch.device("cpu")
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="No GPU")),
]
EMPTY_POINTS = np.empty((0, 5), np.float16)


def create_car(x_m, y_m, yaw_rad=0.0):
    return DetectionTarget(x_m, y_m, 0.0, 4.4, 1.8, 1.5, yaw_rad, "sedan", None)


def create_planar_sweep(rng):
    """Return (96, 5) points, strong returns of two cars plus weak clutter at z = 0, and the cars."""
    cars = [create_car(rng.uniform(10, 65), side * rng.uniform(2, 11)) for side in (-1, 1)]
    car_points = [
        (vehicle.x_m + offset_m, vehicle.y_m, 0, 15, 15) for vehicle in cars for offset_m in (-2, -1, 0)
    ]
    clutter = rng.uniform((0, -16, 0, -10, 3), (72, 16, 0, 0, 8), (90, 5))
    return np.concatenate([car_points, clutter]).astype(np.float16), cars


def create_training_module(directory, training, held_out):
    def create_scene(examples):
        frames = [
            AnnotatedFrame(str(index), [index], targets, None) for index, (_, targets) in enumerate(examples)
        ]
        return SimpleNamespace(
            index=SimpleNamespace(frames=frames),
            load_sweep=lambda index: SimpleNamespace(points=examples[index][0]),
        )

    snapshot = SimpleNamespace(scenes={"train": [create_scene(training)], "val": [create_scene(held_out)]})
    return ProposalTrainingModule(directory / PROPOSALS_FILE, snapshot, Radar4DRecipe(proposal_width=4))


def create_sparse_inputs(device):
    torch.manual_seed(0)
    voxels = Voxels((torch.rand(2, 7, 6, 4) < 0.3).nonzero().to(device), (2, 7, 6, 4))
    features = torch.randn(len(voxels.coordinates), 3, dtype=torch.float64, device=device, requires_grad=True)
    dense = features.new_zeros(*voxels.shape, 3).index_put(voxels.coordinates.unbind(1), features)
    return voxels, features, dense.movedim(-1, 1)


def assert_same_with_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, inputs, upstream) for output in (actual, expected))
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("stride", [1, 2])
def test_sparse_convolution_equals_dense(device, stride):
    voxels, features, dense = create_sparse_inputs(device)
    layer = SparseConvolution(3, 5).to(device).double()
    outputs, kernel_map = voxels.build_coarse_level() if stride == 2 else (voxels, voxels.submanifold)
    kernel = layer.weight.permute(2, 1, 0).unflatten(2, (3, 3, 3))
    reference = functional.conv3d(dense, kernel, stride=stride, padding=1).movedim(1, -1)
    occupied = functional.max_pool3d(dense.detach().abs(), stride, ceil_mode=True).sum(1) > 0

    assert torch.equal(outputs.coordinates, occupied.nonzero())
    assert_same_with_gradients(layer(features, kernel_map), reference[occupied], (features, layer.weight))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("stride", [1, 2])
def test_height_compression_equals_full_height_dense_convolution(device, stride):
    voxels, features, dense = create_sparse_inputs(device)
    layer = HeightCompression(3, 5, 4, stride).to(device).double().eval()
    kernel = layer.linear.weight.view(5, stride, stride, 4, 3).movedim(-1, 1)
    dense = functional.pad(dense, (0, 0, 0, 0, 0, stride - 1))
    reference = functional.conv3d(dense, kernel, stride=stride)[..., 0].relu() / (1 + layer.norm.eps) ** 0.5

    assert_same_with_gradients(layer(features, voxels), reference, (features, layer.linear.weight))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_mixed", [False, True])
def test_empty_sweep_gives_finite_gradient_for_every_weight(tmp_path, device, is_mixed):
    batch = create_training_module(tmp_path, [(EMPTY_POINTS, [])], []).sample_batch(
        np.random.default_rng(0), 1
    )
    batch = {name: tensor.to(device) for name, tensor in batch.items()}
    network = ProposalNetwork(4).to(device)
    with torch.autocast(device, enabled=is_mixed):
        loss = compute_head_loss(network(batch["points"], 1)[1], batch)
    loss.backward()

    assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in network.parameters())


def test_gradients_are_deterministic(tmp_path):
    training_module = create_training_module(tmp_path, [create_planar_sweep(np.random.default_rng(0))], [])
    network = training_module.build_model()
    losses = (
        training_module.compute_loss(network, training_module.sample_batch(np.random.default_rng(1), 2))
        for _ in range(2)
    )
    first, second = (torch.autograd.grad(loss, list(network.parameters())) for loss in losses)

    assert all(map(torch.equal, first, second, strict=True))


def test_detector_learns_planar_radar_and_reloads(tmp_path):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    examples = [create_planar_sweep(rng) for _ in range(50)]
    training_module = create_training_module(tmp_path, [*examples[:40], (EMPTY_POINTS, [])], examples[40:])
    network = training_module.build_model()
    optimiser = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(120):
        training_module.compute_loss(network, training_module.sample_batch(rng, 2)).backward()
        optimiser.step()
        optimiser.zero_grad()
    values = training_module.validate_model(network.eval(), CPU)
    training_module.save_model(network.state_dict(), 120, CPU)
    proposed = load_detector(tmp_path / PROPOSALS_FILE, CPU).predict_proposals(
        [points for points, _ in examples[40:]]
    )
    best_two = [
        match_centres(proposals.centres_m[:2], to_box_array(cars))
        for proposals, (_, cars) in zip(proposed, examples[40:], strict=True)
    ]

    assert values["val_proposal_recall"] > 0.8 > values["lattice_proposal_recall"]
    assert np.mean(best_two) > 0.8


def test_any_sweep_gives_64_proposals_independent_of_batch():
    detector = build_frozen_detector(ProposalNetwork(4).state_dict(), DetectorConfig(4), CPU)
    points = create_planar_sweep(np.random.default_rng(0))[0]
    invalid_points = np.array(
        [[9, 0, 0, np.nan, np.inf], [np.nan, 0, 0, 1, 1], [500, 0, 0, 1, 1]], np.float32
    )
    proposed = detector.predict_proposals([EMPTY_POINTS, invalid_points, points[:1], points, points])

    for proposals in proposed:
        assert [array.shape for array in proposals] == [(64, 3), (64,), (64, 8), (64, 9), (36, 8), (64, 8)]
        assert all(array.dtype == np.float32 and np.isfinite(array).all() for array in proposals)
        assert (np.diff(proposals.score) <= 0).all()
    np.testing.assert_allclose(proposed[3].context, proposed[4].context, atol=1e-5)
    assert len(pack_points([invalid_points])) == len(pack_points([EMPTY_POINTS])) + 1


@pytest.mark.parametrize("yaw_rad", [0.1, 1.5, 3.0, -2.0])
def test_head_decodes_its_target_box(yaw_rad):
    targets = build_head_targets(
        [to_box_array([DetectionTarget(30.3, -4.1, 0.4, 11, 2.5, 3.1, yaw_rad, "large_vehicle", None)])]
    )
    outputs = torch.zeros(1, len(CELL_CENTRES_M), HEAD_CHANNEL_COUNT, requires_grad=True)
    optimiser = torch.optim.Rprop([outputs], 0.1, step_sizes=(1e-4, 1))
    for _ in range(30):
        compute_head_loss(outputs, targets).backward()
        optimiser.step()
        optimiser.zero_grad()
    logits, centres_m, priors = decode_head(outputs[0].detach())

    np.testing.assert_allclose(centres_m[logits.argmax()], [30.3, -4.1, 0.4], atol=0.05)
    np.testing.assert_allclose(
        priors[logits.argmax()], [0, 1, 0, 0, 11, 2.5, 3.1, np.sin(yaw_rad), np.cos(yaw_rad)], atol=0.1
    )


def test_selection_suppresses_duplicates_and_keeps_neighbours():
    logits = np.full(len(CELL_CENTRES_M), -9.0, np.float32)
    centres_m = CELL_CENTRES_M.copy()
    priors = np.tile(np.float32([1, 0, 0, 0, 4.4, 1.8, 1.5, 0, 1]), (len(logits), 1))
    # A car, a duplicate detection at its front, a car in the next lane, and an adjacent pedestrian.
    logits[:4] = (3, 2, 1, 0)
    centres_m[:4] = [(30, 0), (31.9, 0), (30, 3), (30, -1.5)]
    cells = select_proposals(logits, centres_m, priors).tolist()

    assert cells[:3] == [0, 2, 3]
    assert 1 not in cells
    assert len(set(cells)) == 64


def test_augmentation_transforms_boxes_with_their_points():
    rng = np.random.default_rng(0)
    boxes = to_box_array([create_car(30, 5, 0.5), create_car(20, -3, 2.0)])
    front_points = np.zeros((60, 5))
    front_points[:, :2] = (
        boxes[:, :2] + 2.2 * np.column_stack([np.cos(boxes[:, 6]), np.sin(boxes[:, 6])])
    ).repeat(30, 0)
    for _ in range(20):
        points, augmented_boxes = splice_examples(
            augment_example(front_points, boxes, rng), augment_example(front_points, boxes, rng), rng
        )
        expected = (
            augmented_boxes[:, 0]
            + 1j * augmented_boxes[:, 1]
            + augmented_boxes[:, 3] / 2 * np.exp(1j * augmented_boxes[:, 6])
        )
        is_front_point = np.abs(points[:, :1] + 1j * points[:, 1:2] - expected) < 1e-3
        assert is_front_point.any(axis=0).all()
        assert is_front_point.any(axis=1).all()


def test_calibration_recovers_a_known_line():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, 20_000)
    is_hit = rng.random(len(logits)) < 1 / (1 + np.exp(1 - 2 * logits))

    assert fit_score_calibration(1 / (1 + np.exp(-logits)), is_hit) == pytest.approx((2, -1), abs=0.1)
    assert match_centres(np.array([[9, 0], [1, 0], [0, 0]]), np.zeros((1, 2))).tolist() == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("metadata", "cause"), [({"version": "2"}, "newer"), ({}, "not a"), ({"design": '{"width": 4}'}, "not a")]
)
def test_incompatible_file_is_rejected(tmp_path, metadata, cause):
    save_tensors(tmp_path / PROPOSALS_FILE, {"other": torch.zeros(1)}, metadata or None)
    with pytest.raises(UserError, match=cause):
        load_detector(tmp_path / PROPOSALS_FILE, CPU)
