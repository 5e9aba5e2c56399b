"""What the library raises and warns with."""

import copyreg
from functools import partial
from typing import NamedTuple, Self

from lit_collate.core.wording import printable


class SampleRef(NamedTuple):
    """Which sample a message is about. It prints as ``sample 3 (id '000412')``."""

    position: int | None = None
    """In the dataset where that is known, and otherwise in the batch."""
    id: object = None

    def __str__(self) -> str:
        name = "a sample" if self.position is None else f"sample {self.position}"
        return name if self.id is None else f"{name} (id {self.id!r})"


SOME_SAMPLE = SampleRef()


class CodedError(ValueError):
    """An error that holds its problem code and its sample as fields."""

    def __new__(
        cls, *args: object, code: str | None = None, sample: SampleRef | None = None
    ) -> Self:
        if code is not None and _in_worker():
            names = {"__module__": cls.__module__, "fields": {"code": code, "sample": sample}}
            return ValueError.__new__(_WorkerErrorType(cls.__name__, (cls,), names), *args)  # type: ignore[arg-type]
        return super().__new__(cls, *args)

    def __init__(
        self, *args: object, code: str | None = None, sample: SampleRef | None = None
    ) -> None:
        super().__init__(*args)
        self._code = code
        self._sample = sample

    @property
    def code(self) -> str | None:
        """The problem's code, such as ``"box-inverted"``."""
        return self._code

    @property
    def sample(self) -> SampleRef | None:
        """The ``position`` and ``id`` of the sample at fault."""
        return self._sample


class BatchError(CodedError):
    """A sample or a batch is not valid. The message says where, what was found and the fix.

    It is a ``ValueError``, and keeps its fields when it comes from a worker or another rank.

    Args:
        args: the message.
        code: the problem's code.
        sample: the sample at fault.

    Example:
        >>> import torch
        >>> import lit_collate as lc
        >>> target = {"boxes": [[50, 40, 20, 10]], "labels": [1], "image_id": "a"}
        >>> try:
        ...     lc.detection_collate([(torch.zeros(3, 80, 80), target)])
        ... except lc.BatchError as error:
        ...     print(error.code, "in", error.sample)
        box-inverted in sample 0 (id 'a')
    """


class DatasetError(CodedError):
    """A dataset cannot be read. The message names the file, what was found and the fix.

    It is a ``ValueError``.

    Args:
        args: the message.
        code: the problem's code, where it has one.
        sample: the sample at fault, where there is one.

    Example:
        >>> import lit_collate as lc
        >>> try:
        ...     lc.read_dataset("nowhere")
        ... except lc.DatasetError as error:
        ...     print("does not exist" in str(error))
        True
    """

    def __init__(
        self, *args: object, code: str | None = None, sample: SampleRef | None = None
    ) -> None:
        """The message quotes users' files. One from a worker comes inside torch's own lines."""
        if len(args) == 1 and isinstance(args[0], str) and not args[0].startswith("Caught "):
            args = (printable(args[0]),)
        super().__init__(*args, code=code, sample=sample)


class DataWarning(UserWarning):
    """Data was changed or left out, or looks wrong, and the run goes on.

    Python's warning filters silence it, or with ``"error"`` make it stop the run.

    Example:
        >>> import torch
        >>> from warnings import catch_warnings
        >>> import lit_collate as lc
        >>> pokes_out = torch.zeros(3, 80, 80), [[10, 10, 90, 40]], [1]
        >>> with catch_warnings(action="ignore", category=lc.DataWarning):
        ...     lc.DetectionCollate()([pokes_out]).changes
        {'clipped': 1}
    """


class _WorkerErrorType(type):
    """The class of one error in a DataLoader's worker.

    A worker does not send the error itself. It sends the error's class and text, and the main
    process raises ``error_class(text)``. So in a worker each error gets a class of its own, which
    holds the fields. That class arrives as a function that builds the ordinary error with them.
    """

    fields: dict[str, object]


def _error_builder(error_class: type, fields: dict[str, object]) -> partial[object]:
    builder = partial(error_class, **fields)
    vars(builder)["__name__"] = error_class.__name__  # torch puts it into the message
    return builder


copyreg.pickle(_WorkerErrorType, lambda cls: (_error_builder, (cls.__base__, cls.fields)))  # type: ignore[arg-type,return-value]


def _in_worker() -> bool:
    from torch.utils.data import get_worker_info  # the command line starts without torch

    return get_worker_info() is not None
