"""What must be set before torch and the frameworks are imported."""

import os


def prepare(device: str) -> None:
    # One thread, as torchrun gives. A process that has used more cannot be forked safely either.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    # Nor can one that has started CUDA, which merely asking for a device would do.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
