"""What the library raises and warns with."""

import re

from lit_collate.problems.messages import SampleRef

_CODED_LINE = re.compile(r"^[\w.]+Error: (?:.*?: )??\[([a-z-]+)\] (.*)", re.MULTILINE)


class CodedError(ValueError):
    """An error that holds its problem code and its sample as fields.

    A DataLoader's worker sends only an error's class and its traceback as text, and torch raises
    ``error_class(text)``. So an error that is given no code reads both fields from the last line
    of that traceback.
    """

    def __init__(
        self, *args: object, code: str | None = None, sample: SampleRef | None = None
    ) -> None:
        super().__init__(*args)
        if code is None and (lines := _CODED_LINE.findall(str(self))):
            code, message = lines[-1]
            sample = SampleRef.find_in(message)
        self._code, self._sample = code, sample

    @property
    def code(self) -> str | None:
        """The problem's code, such as ``"box-inverted"``."""
        return self._code

    @property
    def sample(self) -> SampleRef | None:
        """The ``position`` and ``id`` of the sample at fault."""
        return self._sample

    @property
    def reason(self) -> str:
        """The message without its code, to quote in another.

        :meta private:
        """
        return str(self).removeprefix(f"[{self.code}] ")


class BatchError(CodedError):
    """A sample or a batch is not valid. The message says where, what was found and the fix.

    It is a ``ValueError``, and keeps its fields when it comes from a worker.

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
        code: the problem's code.
        sample: the sample at fault, where there is one.

    Example:
        >>> import lit_collate as lc
        >>> try:
        ...     lc.read_dataset("nowhere")
        ... except lc.DatasetError as error:
        ...     print("does not exist" in str(error))
        True
    """


class DataWarning(UserWarning):
    """Something looks wrong or has no effect, and the run goes on.

    Python's warning filters silence it, or with ``"error"`` make it stop the run.

    Args:
        args: the message.
        code: the problem's code, which is also kept as ``code``.

    Example:
        >>> import torch
        >>> from warnings import catch_warnings
        >>> import lit_collate as lc
        >>> found = {"boxes": torch.tensor([[8, 8, 40, 30]]), "masks": torch.ones(1, 28, 28)}
        >>> with catch_warnings(record=True, action="always", category=lc.DataWarning) as caught:
        ...     drawing = lc.draw(torch.zeros(3, 80, 80), found)
        >>> caught[0].message.code
        'field-shape'
    """

    def __init__(self, *args: object, code: str | None = None) -> None:
        super().__init__(*args)
        self.code = code
