"""Which line sets the learning rate."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from .patching import Call, wrap


class _Options(dict[str, Any]):
    """A parameter group that tells of each new rate, and stays equal to the dict it replaced."""

    def __init__(self, replaced: dict[str, Any], on_rate: Callable[[], None]) -> None:
        super().__init__(replaced)
        self._replaced, self._seen, self._on_rate = replaced, dict(replaced), on_rate

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            self._on_rate()
        super().__setitem__(key, value)
        self._replaced[key] = self._seen[key] = value

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def catch_up(self) -> None:
        """The script may have kept the dict that it gave the optimizer, and written to that."""
        for key, value in list(self._replaced.items()):
            if key not in self._seen or self._seen[key] is not value:
                super().__setitem__(key, value)
                self._seen[key] = value

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())


def catch_up(optimizer: Optimizer) -> None:
    for options in optimizer.param_groups:
        if isinstance(options, _Options):
            options.catch_up()


def watch_rates(on_rate: Callable[[Optimizer], None]) -> None:
    def replace(original: Call, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        for index, options in enumerate(optimizer.param_groups):
            if type(options) is dict:
                optimizer.param_groups[index] = _Options(options, lambda: on_rate(optimizer))

    wrap(Optimizer, "add_param_group", replace)
    wrap(Optimizer, "__setstate__", replace)
