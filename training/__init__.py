"""Neural models: training, evaluation and inference."""

import os

# Set before the Hugging Face libraries are imported. For a model without safetensors, transformers would
# otherwise send its name to a conversion service, which opens a pull request on the model's repository.
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def disable_openmp_spinning() -> None:
    """Stop OpenMP's idle threads from spinning, which is slow on a busy CPU. Call before importing torch."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
