import pickle

import pytest
import torch
from torch.utils.data import DataLoader

from lit_collate import (
    BatchError,
    BatchValidator,
    DatasetError,
    SquareResize,
    audit,
    detection_collate,
    read_dataset,
)
from tests.support.faults import planted
from tests.support.files import put, put_image, voc_xml
from tests.support.lightning import Recorder, trainer

IMAGE = torch.zeros(3, 40, 60)
VALID = (IMAGE, {"boxes": [[1, 1, 9, 9]], "labels": [1]})
INVERTED = (IMAGE, {"boxes": [[30, 20, 10, 10]], "labels": [1], "image_id": "[box-empty]"})


def error_of(dataset, kind=BatchError, **options):
    with pytest.raises(kind) as caught:
        list(DataLoader(dataset, 2, collate_fn=detection_collate, **options))
    return caught.value


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_code_and_sample_are_fields_also_from_a_worker(context):
    options = {"num_workers": 1, "multiprocessing_context": context} if context else {}
    error = error_of([VALID, INVERTED], **options)
    for same in (error, pickle.loads(pickle.dumps(error))):
        assert type(same) is BatchError
        assert (same.code, same.sample.position) == ("box-inverted", 1)
        assert same.sample.id == "[box-empty]"


def test_an_error_from_inside_a_dataset_keeps_its_fields():
    class Resizes(list):
        def __getitem__(self, i):
            return SquareResize(8)(super().__getitem__(i))

    error = error_of(Resizes([INVERTED]), num_workers=1)
    assert (error.code, error.sample.id) == ("box-inverted", "[box-empty]")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_code_is_never_read_from_users_text(workers):
    sample = (IMAGE, {"boxes": [[1, 1, 9, 9]], "labels": ["see [my-set]"]})
    error = error_of([sample], num_workers=workers)
    assert "see [my-set]" in str(error) and error.code == "unreadable-sample"
    assert [problem.code for problem in audit([sample]).problems] == ["unreadable-sample"]
    assert BatchError("[box-inverted] by hand").code is None


def test_the_validators_error_has_its_first_problems_fields():
    loader = DataLoader([planted("xywh")], None, collate_fn=tuple)
    with pytest.raises(BatchError) as caught:
        trainer(callbacks=BatchValidator()).fit(Recorder(), loader)
    assert (caught.value.code, caught.value.sample) == ("box-inverted", (0, "id0"))


def test_a_dataset_error_has_a_code(tmp_path):
    for name in "ab":
        put_image(tmp_path / f"{name}.jpg")
        put(tmp_path / f"{name}.xml", voc_xml([]))
    put(tmp_path / "a.jpg", (tmp_path / "a.jpg").read_bytes()[:-200])
    error = error_of(read_dataset(tmp_path), DatasetError, num_workers=1)
    assert error.code == "unreadable-image"
    (tmp_path / "b.jpg").unlink()
    with pytest.raises(DatasetError) as caught:
        read_dataset(tmp_path)
    assert caught.value.code == "missing-image"
