"""The model kinds by name. To add one, implement `ModelKind` in a new package and list it here.

Entries are import paths, so that `--help` can list the names without importing any model.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from dopplerlens.core.utils.errors import ModelError

if TYPE_CHECKING:
    from dopplerlens.training.model_kind import ModelKind

MODEL_KINDS = {
    "compact": "dopplerlens.training.compact.kind:CompactKind",
    "star": "dopplerlens.training.star.kind:StarKind",
    "radar4d": "dopplerlens.training.radar4d.kind:Radar4DKind",
}
# Models without a training run. Each is constructed from a project's mask cache and a device.
BUILT_IN_MODELS = {"camera": "dopplerlens.training.camera.model:CameraModel"}
PRETRAINED_KIND = "star"  # loads a Hugging Face name or directory, which has no model card


def get_model_kind(name: str) -> "ModelKind[Any]":
    """Return the kind that is registered as `name`. This imports no torch."""
    if name not in MODEL_KINDS:
        raise ModelError(f"There is no model kind {name!r}. This version has {', '.join(MODEL_KINDS)}.")
    kind: ModelKind[Any] = resolve_name(MODEL_KINDS[name])()
    return kind
