"""The private names of torch that the observer wraps or imports."""

from pkgutil import resolve_name

import torch

# Without one of these the observer would miss a part of the run, and judge the rest wrongly.
_NAMES = (
    "torch._C:DisableTorchFunctionSubclass",
    "torch.multiprocessing.spawn:_wrap",
    "torch.nn.modules.batchnorm:_BatchNorm",
    "torch.nn.modules.batchnorm:_NormBase",
    "torch.nn.modules.module:Module._call_impl",
    "torch.nn.utils.clip_grad:_clip_grads_with_norm_",
    "torch.utils._device:_device_constructors",
    "torch.utils.data._utils.fetch:_IterableDatasetFetcher.fetch",
    "torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch",
    "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__",
)


def require_torch_names() -> None:
    for name in _NAMES:
        try:
            resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise RuntimeError(
                f"samestep check cannot observe torch {torch.__version__}, which has no "
                f"`{name.replace(':', '.')}`. Run the script with a version of torch that this "
                "samestep was tested with, or install a later samestep."
            ) from error
