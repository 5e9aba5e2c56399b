"""How a `SampleRecord` travels through code that knows only tensors, tuples and dicts.

Inside the pipeline a record is a field of the `Sample` or of the `DetectionBatch`. Outside it, as
in torchvision's targets and fastai's tuples, it is attached to the tensors, where no model or
loop sees it. Only `SquareResize` stores it under `RECORD_KEY`, where the sample has a dict: the
transforms that follow it may replace every tensor.
"""

from lit_collate.structures.record import BatchRecords, SampleRecord

RECORD_KEY = "square_resize"
_ATTRIBUTE = "lit_collate_records"


def attach_records(records: BatchRecords, *holders: object) -> None:
    """Attach the records to each tensor or image, so that they outlive a step that replaces one.

    They are attached as plain data, which ``torch.load`` accepts in a sample that was saved.
    """
    state = records.skipped, [vars(record) for record in records]
    for holder in holders:
        setattr(holder, _ATTRIBUTE, state)


def find_records(*values: object) -> BatchRecords:
    """A copy of the records of the first value that is one or holds some. Empty if none does."""
    for value in values:
        if isinstance(value, SampleRecord):
            return BatchRecords([value.copy()])
        if (state := getattr(value, _ATTRIBUTE, None)) is not None:
            records = BatchRecords(map(SampleRecord.from_fields, state[1]))
            records.skipped = state[0]
            return records
    return BatchRecords()


def find_record(*values: object) -> SampleRecord | None:
    """`find_records` for the parts of one sample."""
    records = find_records(*values)
    return records[0] if records else None
