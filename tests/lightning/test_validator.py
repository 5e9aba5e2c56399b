import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import Resize, v2

from lit_collate import BatchError, BatchValidator, DataWarning, build_detector
from tests.support.faults import FAULTS, WARNINGS, planted, valid_batch
from tests.support.frameworks import as_is
from tests.support.lightning import Given, Recorder, painted_samples, trainer


def loader(batches, workers=0):
    return DataLoader(batches, batch_size=None, num_workers=workers, collate_fn=as_is)


@pytest.mark.parametrize(("name", "workers"), [*((name, 0) for name in FAULTS), ("xywh", 1)])
def test_planted_faults(name, workers):
    _, code, words = FAULTS[name]
    model = Recorder()
    model.detector = build_detector("fcos_tiny", 3, 64)
    catching = pytest.warns(DataWarning) if name in WARNINGS else pytest.raises(BatchError)
    with catching as caught:
        trainer(callbacks=BatchValidator(size=(64, 128))).fit(
            model, loader([planted(name)], workers)
        )
    message = str(caught.pop(DataWarning).message if name in WARNINGS else caught.value)
    assert "1 problem" in message and f"[{code}]" in message and words in message
    assert len(model.seen["train"]) == (name in WARNINGS)


def test_true_half_precision_casts_a_tuples_boxes():
    with pytest.raises(BatchError, match="box-dtype"):
        trainer(precision="bf16-true", callbacks=BatchValidator()).fit(
            Recorder(), loader([valid_batch()])
        )


@pytest.mark.parametrize("stage", ["sanity check", "validation", "test", "prediction"])
def test_every_stage_and_loader(stage):
    good, bad = loader([valid_batch()]), loader([planted("xywh")])
    run, model = (
        trainer(callbacks=BatchValidator(), num_sanity_val_steps=int(stage == "sanity check")),
        Recorder(),
    )
    with pytest.raises(BatchError, match=f"in {stage} batch 0"):
        if stage in ("test", "prediction"):
            getattr(run, stage[:7])(model, bad)
        run.fit(model, good, [good, bad])


def test_combined_training_loaders():
    with pytest.raises(BatchError, match="loader 'b'"):
        trainer(callbacks=BatchValidator()).fit(
            Recorder(), {"a": loader([valid_batch()]), "b": loader([planted("xywh")])}
        )


def test_watching_and_warning():
    batches = [valid_batch(), valid_batch(), planted("xywh"), valid_batch(), planted("xywh")]
    trainer(callbacks=BatchValidator()).fit(Recorder(), loader(batches))
    with pytest.raises(BatchError, match="batch 2"):
        trainer(callbacks=BatchValidator(every_n_steps=2)).fit(Recorder(), loader(batches))
    with pytest.warns(DataWarning) as caught:
        trainer(callbacks=BatchValidator(every_n_steps=1, on_problem="warn")).fit(
            model := Recorder(), loader(batches)
        )
    assert len(model.seen["train"]) == 5 and sum(w.category is DataWarning for w in caught) == 1


def test_an_empty_first_batch_leaves_the_check_to_the_next():
    with pytest.raises(BatchError, match="batch 1"):
        trainer(callbacks=BatchValidator()).fit(
            Recorder(), loader([planted("nothing"), planted("xywh")])
        )


def test_checking_changes_nothing_and_prints_one_line(capsys):
    def run(callbacks):
        torch.manual_seed(0)
        data = Given(
            train=painted_samples(12), val=painted_samples(4), transform=v2.RandomRotation(9)
        )
        trainer(max_epochs=2, callbacks=callbacks).fit(model := Recorder(), data)
        return (
            model.weight.item(),
            model.ids("train"),
            [batch.boxes.tolist() for batch in model.seen["train"]],
        )

    assert run([]) == run([BatchValidator()])
    assert capsys.readouterr().out.count("BatchValidator: no problems") == 1


class Lazy(torch.utils.data.Dataset):
    def __init__(self, make):
        self.make, self.reads = make, 0

    def __len__(self):
        return 10_000

    def __getitem__(self, i):
        self.reads += 1
        return self.make(i)


def with_boxes(count):
    return torch.zeros(3, 30, 30), {"boxes": np.full((count, 4), 0.5), "image_id": f"n{count}"}


def sized_by_a_pair(i, size=(8, 8)):
    return Image.new("RGB", (9, 9)).resize((size, size)), i


STOCK_FAILURES = {
    "box counts": (
        lambda i: with_boxes(2 - i % 2),
        r"\['boxes'\] has the shape \(2, 4\) in sample 0 \(id 'n2'\) and \(1, 4\) in sample "
        r"1.*numbers of boxes",
    ),
    "image sizes": (
        lambda i: (torch.zeros(3, 20 + 3 * (i % 2), 25 + 2 * (i % 2)), "text"),
        r"\(3, 23, 27\).*differ in size",
    ),
    "shorter side": (
        lambda i: (v2.Resize(8)(torch.zeros(3, 20, 10 + 30 * (i % 2))), 0),
        "only the shorter side",
    ),
    "emptied by a crop": (lambda i: with_boxes(1 - i % 2), "a crop removed its last box"),
    "size as two pairs": (
        lambda i: (Resize(((8, 8), (8, 8)))(Image.new("RGB", (9, 9))), i),
        "pair where an int was expected",
    ),
    "size as a pair": (sized_by_a_pair, "pair where an int was expected"),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", STOCK_FAILURES)
def test_a_stock_loaders_error_gains_its_cause(name, workers):
    make, words = STOCK_FAILURES[name]
    errors = []
    for callbacks in ([], [BatchValidator()]):
        dataset = Lazy(make)
        with pytest.raises((RuntimeError, TypeError)) as caught:
            trainer(callbacks=callbacks).fit(
                Recorder(), DataLoader(dataset, 2, num_workers=workers)
            )
        errors.append(caught.value)
    assert type(errors[0]) is type(errors[1]) and str(errors[1]).startswith(str(errors[0]))
    assert caught.match(f"(?s)BatchValidator: .*{words}") and dataset.reads < 100


def test_a_rare_odd_sample_is_found():
    dataset = Lazy(lambda i: (torch.zeros(3, 8, 8 + (i == 101)), {"image_id": f"n{i}"}))
    with pytest.raises(RuntimeError, match="id 'n101'"):
        trainer(callbacks=BatchValidator()).fit(Recorder(), DataLoader(dataset, 50))
    assert dataset.reads < 250


def test_the_models_own_stacking_error_is_left_alone():
    class Stacks(Recorder):
        def training_step(self, batch, batch_idx):
            torch.stack([torch.zeros(1), torch.zeros(2)])

    with pytest.raises(RuntimeError) as caught:
        trainer(callbacks=BatchValidator()).fit(Stacks(), loader([valid_batch()]))
    assert "BatchValidator" not in str(caught.value)
