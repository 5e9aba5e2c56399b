"""The probe for boxes left behind, and that it has no effect on training."""

import multiprocessing
import random
import socket

import albumentations as A
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

from lit_collate import BatchError, BatchValidator, audit, read_dataset
from tests.support.frameworks import Ignoring, fit_lightning, outcome_of, unzip
from tests.support.lightning import Given, Recorder, Stream, painted_samples, trainer

FLOAT = v2.ToDtype(torch.float32, scale=True)
MOVES = {
    "flip": v2.RandomHorizontalFlip(),
    "crop": v2.RandomResizedCrop(128, (0.5, 1)),
    "rotation": v2.RandomRotation(20),
}
COLOURS = v2.Compose(
    [v2.ColorJitter(0.4, 0.4, 0.4, 0.1), v2.GaussianBlur(5), v2.GaussianNoise(), v2.RandomErasing()]
)
READS = multiprocessing.Value("i", 0)  # shared with the probe's process


class Augmented(torch.utils.data.Dataset):
    def __init__(self, samples, transform, is_joint=False):
        self.samples, self.transform, self.is_joint = samples, transform, is_joint

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, i):
        READS.value += 1
        image, target = self.samples[i]
        image = FLOAT(image)
        if not self.is_joint:
            return self.transform(image), dict(target)
        boxes = tv_tensors.BoundingBoxes(
            target["boxes"], format="XYXY", canvas_size=image.shape[1:]
        )
        image, target = self.transform(image, {"boxes": boxes, "labels": target["labels"]})
        return v2.SanitizeBoundingBoxes()(image, target)


@pytest.fixture(scope="module")
def voc_samples(real):
    dataset, samples = read_dataset(real / "voc2007", "trainval"), []
    for image, target in (dataset[i] for i in range(8)):
        scale = 128 / torch.tensor([image.shape[2], image.shape[1]] * 2)
        samples.append((v2.Resize((128, 128))(image), {**target, "boxes": target["boxes"] * scale}))
    return samples


@pytest.fixture
def fit(capsys):
    """The probe is the same in both frameworks, so most tests here run in one."""

    def fit(train, **options):
        return outcome_of(lambda: fit_lightning(Ignoring(), train, None, options), capsys)

    return fit


def loader(dataset, **options):
    return DataLoader(dataset, 4, collate_fn=unzip, **options)


@pytest.mark.parametrize("name", MOVES)
def test_a_move_of_the_image_alone_is_found_and_a_joint_one_passes(name, voc_samples, fit):
    with pytest.raises(BatchError, match="boxes-left-behind"):
        fit(loader(Augmented(voc_samples, MOVES[name])))
    outcome = fit(loader(Augmented(voc_samples, MOVES[name], is_joint=True)))
    assert outcome.passed and "Probed for boxes left behind: 8 images" in outcome.printed


def test_colour_blur_noise_and_erasing_pass(voc_samples, fit):
    assert fit(loader(Augmented(voc_samples, COLOURS))).passed


def test_a_joint_flip_of_a_centred_or_a_whole_image_box_passes(voc_samples, fit):
    for box, move in (([30.0, 20, 98, 70], "flip"), ([0.0, 0, 128, 128], "crop")):
        target = {"boxes": torch.tensor([box]), "labels": torch.tensor([1])}
        samples = [(image, target) for image, _ in voc_samples]
        assert fit(loader(Augmented(samples, MOVES[move], is_joint=True))).passed


def test_fresh_noise_on_each_load_passes(fit):
    assert fit(loader(Augmented(painted_samples(8, count=2), torch.rand_like))).passed


def test_a_data_modules_own_transform():
    def flip(image, target):
        return MOVES["flip"](image), target

    with pytest.raises(BatchError, match="boxes-left-behind"):
        data = Given(train=painted_samples(8, count=2), transform=flip)
        trainer(callbacks=BatchValidator()).fit(Recorder(), data)


class SizedStream(Stream):
    def __len__(self):
        return len(self.samples)


def test_it_is_bounded_can_be_switched_off_and_leaves_streams_alone(fit, monkeypatch):
    def extra_reads(wrap=lambda dataset: dataset, **options):
        READS.value = 0
        dataset = Augmented(painted_samples(4, count=2) * 20, FLOAT)
        assert fit(DataLoader(wrap(dataset), 40, collate_fn=unzip), **options).passed
        return READS.value - len(dataset)

    assert extra_reads() == 48
    assert extra_reads(ignore=["boxes-left-behind"]) == 0
    assert extra_reads(SizedStream) <= 1  # the index past the end
    monkeypatch.setattr("lit_collate.checks.dataset_checks._PROBE_SECONDS", 0)
    assert extra_reads() == 0


MODULE_RNG = np.random.default_rng()


class Stateful(Augmented):
    """It draws on every kind of generator, and counts its calls."""

    def __init__(self):
        super().__init__(painted_samples(12, count=2), FLOAT)
        MODULE_RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state
        self.own = random.Random(0), np.random.RandomState(0), torch.Generator().manual_seed(0)
        self.brighten, self.calls = A.Compose([A.RandomBrightnessContrast(p=1)], seed=0), 0

    def __getitem__(self, i):
        self.calls += 1
        image, target = super().__getitem__(i)
        draws = [random.random(), np.random.rand(), torch.rand(1).item(), MODULE_RNG.random()]
        draws += [self.own[0].random(), self.own[1].rand()]
        draws += [torch.rand(1, generator=self.own[2]).item(), self.calls]
        draws += [self.brighten(image=np.full((2, 2, 3), 0.5, np.float32))["image"].mean()]
        return image, {**target, "draws": draws}


class Summing(Ignoring):
    def forward(self, batch):
        return super().forward(batch) * float(sum(sum(target["draws"]) for target in batch[1]))


def test_training_is_bit_identical(framework):
    def weight(options):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        framework(model := Summing(), loader(Stateful(), shuffle=True), None, options)
        return model.weight.item(), random.random(), np.random.rand(), torch.rand(1).item()

    assert weight(None) == weight({"num_classes": 4})


class UsedUp(torch.utils.data.Dataset):
    """Each sample can be read once by each copy of it."""

    def __init__(self):
        self.records = [{"xywh": np.array([[4.0, 6, 9, 9]]), "label": 1} for _ in range(8)]
        self.recent = []

    def __len__(self):
        return len(self.records)

    def __getitem__(self, i):
        self.recent.append(i)
        boxes, label = torch.as_tensor(self.records[i]["xywh"]), self.records[i].pop("label")
        boxes[:, 2:] += boxes[:, :2]
        target = {"boxes": boxes.float(), "labels": torch.tensor([label])}
        return torch.rand(3, 64, 64), {**target, "draws": [boxes.sum(), len(self.recent)]}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_changes_itself_trains_the_same(workers, framework):
    def weight(options):
        torch.manual_seed(0)
        framework(model := Summing(), loader(UsedUp(), num_workers=workers), None, options)
        return model.weight.item()

    assert weight(None) == weight({"num_classes": 4})


PAST = []


class Seeing(Ignoring):
    def forward(self, batch):
        self.seen = [*getattr(self, "seen", []), *batch[0]]
        return super().forward(batch)


def test_a_transform_that_keeps_past_images_gives_the_same_batches(framework):
    def images(options):
        PAST.clear(), torch.manual_seed(0)
        own, rng = [], random.Random(0)

        def mix(image):
            own.append(image), PAST.append(image)
            return (rng.choice(own).mean() + rng.choice(PAST).mean() + image) / 3

        dataset = Augmented(painted_samples(12, count=2), mix)
        framework(model := Seeing(), loader(dataset), None, options)
        return torch.cat([image.flatten() for image in model.seen])

    assert images(None).equal(images({"num_classes": 4}))


def test_open_files_are_not_disturbed(tmp_path, fit):
    (tmp_path / "numbers").write_bytes(bytes(range(200)))
    with open(tmp_path / "numbers", "rb", 0) as numbers, open(tmp_path / "log", "wb", 0) as log:

        def copy_a_number(image):
            log.write(numbers.read(1))
            return image

        outcome = fit(loader(Augmented(painted_samples(8, count=2), copy_a_number)))
    assert "left behind: 8 images" in outcome.printed
    assert (tmp_path / "log").read_bytes() == bytes(range(8))


def test_an_open_connection_is_not_used(fit):
    server, client = socket.socketpair()
    with server, client:
        server.sendall(bytes(range(200)))
        received = []

        def receive(image):
            received.extend(client.recv(1))
            return image

        outcome = fit(loader(Augmented(painted_samples(8, count=2), receive)))
    assert "could not be probed" in outcome.printed and received == list(range(8))


def test_where_nothing_can_be_forked_only_the_audit_probes(fit, monkeypatch):
    monkeypatch.setattr("lit_collate.checks.reloading.can_fork", lambda loader: False)
    flipped, READS.value = Augmented(painted_samples(8, count=2), MOVES["flip"]), 0
    assert "could not be probed" in fit(loader(flipped)).printed and READS.value == 8
    assert [problem.code for problem in audit(flipped).problems] == ["boxes-left-behind"]


def test_describing_a_hugging_face_dataset_does_not_run_its_transform_here(fit):
    datasets, calls = pytest.importorskip("datasets"), []

    def transform(rows):
        calls.extend(rows["n"])
        images, targets = zip(*painted_samples(len(rows["n"]), count=2))
        return {"image": [FLOAT(image) for image in images], "target": list(targets)}

    def collate(rows):
        return [row["image"] for row in rows], [row["target"] for row in rows]

    dataset = datasets.Dataset.from_dict({"n": range(4)}).with_transform(transform)
    assert fit(DataLoader(dataset, 2, collate_fn=collate)).passed and calls == [0, 1, 2, 3]


def test_with_workers_it_runs_in_one(fit):
    flipped = Augmented(painted_samples(8, count=2), MOVES["flip"])
    with pytest.raises(BatchError, match="boxes-left-behind"):
        fit(loader(flipped, num_workers=1))


def test_the_line_says_when_it_could_not_run(fit):
    assert "could not be probed" in fit(loader(SizedStream(painted_samples(4, count=1)))).printed


def test_the_audit_reads_a_processors_samples_and_says_when_it_has_none():
    labels = {"boxes": torch.tensor([[0.5, 0.5, 0.2, 0.2]]), "class_labels": torch.tensor([0])}
    report = audit([{"pixel_values": torch.rand(3, 32, 32), "labels": labels}])
    assert (report.problems, report.boxes) == ([], 1)
    assert [problem.code for problem in audit(DataLoader([])).problems] == ["not-checked"]


def test_the_audit_has_the_same_probe_and_forms(voc_samples):
    flipped = Augmented(voc_samples, MOVES["flip"])
    for source in (flipped, loader(flipped)):
        assert [problem.code for problem in audit(source).problems] == ["boxes-left-behind"]
        assert not audit(source, ignore=["boxes-left-behind"]).problems
    rows = torch.tensor([[0, 0, 0.5, 0.5, torch.nan, 0.1]])
    report = audit(DataLoader([(torch.rand(1, 3, 9, 9), rows)], None))
    assert [problem.code for problem in report.problems] == ["box-not-finite"]
    report = audit(DataLoader([{"frames": torch.rand(3, 9, 9)}]))
    assert [problem.code for problem in report.problems] == ["not-checked"]
