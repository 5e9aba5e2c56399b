"""Users' own models, which implement `DetectorAdapter` themselves."""

from collections.abc import Callable, Iterable
from typing import TypeVar, cast

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lit_collate.models.adapters.base import (
    UNSUPPORTED_MODEL,
    AdapterOptions,
    DetectorAdapter,
    ModelFamily,
    ModelTraits,
    traits_of,
    unwrap,
)
from lit_collate.problems import Code, plural
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.targets import Prediction

UNTRAINED_PARAMETERS = Code(
    "untrained-parameters",
    "warning",
    meaning="A trainable parameter is in none of the model's `parameter_groups()`.",
    fix="Add it to a group, or freeze it with `requires_grad_(False)`.",
)

Result = TypeVar("Result")

_MEMBERS = ("num_classes", "losses", "detect", "parameter_groups")


class AdapterModule(nn.Module):
    """Turns an adapter that is not an ``nn.Module`` into one, with the same parameters.

    Exported learners pickle it by this module's path.
    """

    def __init__(self, adapter: DetectorAdapter) -> None:
        super().__init__()
        self.adapter = adapter
        for name, value in vars(adapter).items():
            if isinstance(value, nn.Module | nn.Parameter):
                setattr(self, name, value)
        held = set(map(id, self.parameters()))
        if any(id(one) not in held for group in adapter.parameter_groups() for one in group):
            raise UNSUPPORTED_MODEL.exception(
                f"{type(adapter).__name__} trains parameters that none of its attributes holds, so "
                "they would not be moved or saved. Keep the model as self.model."
            )

    @property
    def num_classes(self) -> int | None:
        return self.adapter.num_classes

    @property
    def traits(self) -> ModelTraits:
        return traits_of(self.adapter)

    def losses(self, batch: DetectionBatch) -> dict[str, Tensor]:
        return self.adapter.losses(batch)

    def detect(self, batch: DetectionBatch) -> list[Prediction]:
        return self.adapter.detect(batch)

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        return self.adapter.parameter_groups()


class _ThroughDDP:
    """Runs inside DDP's ``forward``, since only then are gradients and buffers exchanged."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.ddp, self.inner = ddp, cast(DetectorAdapter, unwrap(ddp))

    def __getattr__(self, name: str) -> object:
        return getattr(self.inner, name)

    def losses(self, batch: DetectionBatch) -> dict[str, Tensor]:
        return self._run(self.inner.losses, batch)

    def detect(self, batch: DetectionBatch) -> list[Prediction]:
        return self._run(self.inner.detect, batch)

    def _run(self, method: Callable[[DetectionBatch], Result], batch: DetectionBatch) -> Result:
        def redirect(_: None) -> Result:
            del self.ddp.module.forward
            return method(batch)

        self.ddp.module.forward = redirect
        return self.ddp(None)


def missing_members(model: object) -> list[str]:
    return [name for name in _MEMBERS if not hasattr(model, name)]


def refuse_incomplete(model: nn.Module) -> None:
    """Refuse a model that has only some of the adapter's members."""
    inner = unwrap(model)
    if all(callable(getattr(type(inner), name, None)) for name in ("losses", "detect")):
        raise UNSUPPORTED_MODEL.exception(
            f"{type(inner).__name__} has losses and detect, and lacks "
            f"{' and '.join(missing_members(inner))}. A DetectorAdapter needs all four."
        )


def warn_of_ungrouped(model: nn.Module, groups: Iterable[Iterable[nn.Parameter]]) -> None:
    grouped = {id(parameter) for group in groups for parameter in group}
    names = [
        name
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and id(parameter) not in grouped
    ]
    if names:
        UNTRAINED_PARAMETERS.warn(
            f"parameter_groups() leaves out {plural(len(names), 'parameter')}, e.g. {names[0]}, "
            "so they are not trained. Add them, or freeze them with requires_grad_(False)."
        )


def _adapter(model: nn.Module, options: AdapterOptions) -> DetectorAdapter:
    adapter = _ThroughDDP(model) if isinstance(model, DistributedDataParallel) else unwrap(model)
    return cast(DetectorAdapter, adapter)


FAMILY = ModelFamily(lambda model: not missing_members(unwrap(model)), _adapter)
