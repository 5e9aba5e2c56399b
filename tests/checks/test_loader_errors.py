"""Which errors are blamed on a loader. The frameworks' own tests have the usual causes."""

import pytest
import torch
from torch.utils.data import DataLoader
from torchvision.transforms import Resize

from lit_collate import BatchValidator, audit
from tests.support.frameworks import Ignoring, Module, unzip
from tests.support.lightning import painted_samples, trainer


class StacksAtTheEnd(Module):
    def on_train_epoch_end(self):
        torch.stack([torch.zeros(1), torch.zeros(2)])


@pytest.mark.parametrize("options", [{"batch_size": 2, "collate_fn": unzip}, {"batch_size": 1}])
def test_a_hooks_stacking_error_is_not_blamed_on_the_loader(options):
    samples = [(torch.rand(3, 8, 8 + i), 0) for i in range(4)]
    with pytest.raises(RuntimeError, match="stack expects") as caught:
        run = trainer(callbacks=BatchValidator())
        run.fit(StacksAtTheEnd(Ignoring()), DataLoader(samples, **options))
    assert "BatchValidator" not in str(caught.value)


def test_the_sample_that_is_named_is_one_that_the_collate_fails_on():
    def stack_images(samples):
        images, targets = unzip(samples)
        return torch.stack(images), targets

    targets = [painted_samples(1, count=1 + i % 2)[0][1] for i in range(4)]
    samples = [(torch.rand(3, 200, 200 + (i == 3)), targets[i]) for i in range(4)]
    (problem,) = audit(DataLoader(samples, 4, collate_fn=stack_images)).problems
    assert (problem.code, problem.sample.position) == ("not-stackable", 3)


class Failing(torch.utils.data.Dataset):
    def __init__(self, load):
        self.load = load

    def __len__(self):
        return 2

    def __getitem__(self, i):
        return self.load()


@pytest.mark.parametrize(
    ("load", "code"),
    [
        (lambda: Resize(((8, 8), (8, 8)))(torch.rand(3, 9, 9)), "image-size"),
        (lambda: (8, 8) // 2, "image-size"),
        (lambda: tuple("ab")["boxes"], "unreadable-sample"),
    ],
)
def test_a_pair_for_an_int_is_told_from_other_type_errors(load, code):
    assert [problem.code for problem in audit(DataLoader(Failing(load))).problems] == [code]
