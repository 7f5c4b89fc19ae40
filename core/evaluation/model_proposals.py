"""Association of a radar model's proposals with a sweep's returns, and pixel answers from them."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dopplerlens.core.datasets.records import WINDOW_SWEEPS, CameraRecord, Scene
from dopplerlens.core.evaluation.model_card import ModelCard, resolve_card
from dopplerlens.core.geometry.velocity import MOTION_NAMES, classify_motion, compute_norms
from dopplerlens.core.labels.records import DECIMALS
from dopplerlens.core.questions.records import Answer, format_speed
from dopplerlens.core.radar.associations import Associations, ProposalSource, find_proposal_at_pixel
from dopplerlens.core.radar.proposer import RadarWindow, assign_returns_by_score
from dopplerlens.core.radar.sweeps import correct_inverted_mount
from dopplerlens.core.scenes.predictions import SceneModel, ScenePrediction
from dopplerlens.core.utils.arrays import Floats

_MIN_AZIMUTH_COSINE = 0.3  # at larger azimuths, radial speed barely constrains longitudinal motion


class WindowPrediction(NamedTuple):
    """A model's prediction for one radar window, and the returns associated with its proposals."""

    prediction: ScenePrediction
    associations: Associations
    sweep_count: int


def build_model_origin(name: str) -> ProposalSource:
    return ProposalSource("model", Path(name).name or name)


def predict_window(model: SceneModel, name: str, window: RadarWindow, language: bool) -> WindowPrediction:
    """Run the model `name` on `window`. `language` also runs its slow language path."""
    unassociated = window.unassigned
    prediction = model.predict_scene(window.sweeps, unassociated.period_mps, language)
    associations = associate_proposals(unassociated, name, prediction.proposals)
    associations = replace(associations, categories=prediction.categories, weights=prediction.weights)
    return WindowPrediction(prediction, associations, len(window.sweeps))


def associate_proposals(unassociated: Associations, name: str, proposals: Floats) -> Associations:
    """Assign a sweep's returns to `proposals`, which are rows of x, y, z, score and relative m/s."""
    centres_m = correct_inverted_mount(unassociated.radar_record, proposals[:, :3])
    score = proposals[:, 3]
    radial_mps = proposals[:, 4]
    # The model gives only a radial speed, so each path is assumed to run along the radar's axis.
    cosine = centres_m[:, 0] / np.maximum(compute_norms(centres_m), 1e-3)
    displacement_m = np.outer(
        np.nan_to_num(radial_mps) / np.maximum(cosine, _MIN_AZIMUTH_COSINE), unassociated.times_s
    )
    return replace(
        unassociated,
        paths_m=centres_m[:, None] + displacement_m[..., None] * [1, 0, 0],
        radial_relative_mps=radial_mps,
        proposal_indices=assign_returns_by_score(unassociated.sweep.xyz_m, centres_m, score),
        source=build_model_origin(name),
        score=score,
    )


def list_model_caveats(card: ModelCard | None, scene: Scene, sweep_count: int | None) -> list[str]:
    """Return the reasons why predictions on `scene` are not a fair test of the model."""
    is_training_scene = card is not None and scene.id in resolve_card(card, [scene]).trained_on
    is_short = sweep_count is not None and sweep_count < WINDOW_SWEEPS
    reasons = {
        "The model trained on this scene.": is_training_scene,
        "The model trained on simulated data.": card is not None and card.simulated,
        f"This window has only {sweep_count} of the {WINDOW_SWEEPS} sweeps that it expects.": is_short,
    }
    return [reason for reason, applies in reasons.items() if applies]


def build_pixel_answer(
    name: str, window_prediction: WindowPrediction, camera_record: CameraRecord, u: float, v: float
) -> Answer:
    """Return the answer of the proposal at pixel (`u`, `v`).

    The model predicts no ego speed, so the velocity over ground is derived from the poses.
    """
    prediction = window_prediction.prediction
    associations = window_prediction.associations
    evidence: dict[str, Any] = {
        "scene": prediction.answers,
        "sweeps": window_prediction.sweep_count,
        "proposal": None,
    }
    if not camera_record.camera.calibrated:
        note = "This camera has no calibration, so proposals cannot be projected."
        return Answer(name, note=note, evidence=evidence)
    if (index := find_proposal_at_pixel(associations, camera_record, u, v)) is None:
        return Answer(name, note="No confident proposal is at this pixel.", evidence=evidence)
    ground_mps, relative_mps = (
        _round_finite(associations.compute_radial_mps(target)[index]) for target in ("ground", "relative")
    )
    evidence["proposal"] = {
        "rank": index + 1,
        "centre_m": [_round_finite(coordinate_m) for coordinate_m in associations.centres_m[index]],
        "category": prediction.categories[index],
        "score": _round_finite(prediction.score[index]),
        "weight": _round_finite(prediction.weights[index]),
    }
    return Answer(
        name,
        MOTION_NAMES[classify_motion(associations.compute_radial_mps("ground"))[index]],
        ground_mps,
        relative_mps,
        note=f"Proposal {index + 1}, {prediction.categories[index].replace('_', ' ')} at "
        f"{compute_norms(associations.centres_m)[index]:.1f} m: {format_speed(relative_mps)} m/s relative.",
        evidence=evidence,
    )


def _round_finite(value: float) -> float | None:
    return round(float(value), DECIMALS) if np.isfinite(value) else None
