"""The text of ``learn.summary`` for a detector."""

from collections.abc import Iterator

from fastai.learner import Learner
from torch import nn


def summary_of(learn: Learner) -> str:
    lines = [_model_table(learn.model, tuple(learn.dls.train.one_batch()[0].shape)), ""]
    lines += [f"Optimizer used: {learn.opt_func}", f"Loss function: {learn.loss_func}", ""]
    if learn.opt is not None and learn.opt.frozen_idx:
        lines += [f"Model frozen up to parameter group #{learn.opt.frozen_idx}", ""]
    return "\n".join([*lines, "Callbacks:", *(f"  - {cb}" for cb in learn.cbs.sorted("order"))])


def _model_table(model: nn.Module, input_shape: tuple[int, ...]) -> str:
    """List a detector's parts. fastai's own table needs every layer to return a tensor."""

    def counts(module: nn.Module) -> tuple[int, int]:
        sizes = [(parameter.numel(), parameter.requires_grad) for parameter in module.parameters()]
        return sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)

    def rows(module: nn.Module, depth: int) -> Iterator[str]:
        for name, child in module.named_children():
            total, trainable = counts(child)
            if total:
                title, kind = "  " * depth + name, type(child).__name__[:26]
                yield f"{title:<26}{kind:<28}{total:>11,}{trainable:>11,}"
                if depth < 2:
                    yield from rows(child, depth + 1)

    total, trainable = counts(model)
    lines = [
        f"{type(model).__name__} (Input shape: {' x '.join(map(str, input_shape))})",
        "=" * 76,
        f"{'Layer':<26}{'Type':<28}{'Params':>11}{'Trainable':>11}",
        "=" * 76,
        *rows(model, 0),
        "_" * 76,
        f"Total params: {total:,}",
        f"Total trainable params: {trainable:,}",
        f"Total non-trainable params: {total - trainable:,}",
    ]
    return "\n".join(lines)
