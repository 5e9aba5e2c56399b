"""Which images an epoch shows, and how often: balance=, sample_weights, ranks and streams."""

from collections import Counter

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint

from lit_collate import Augment, DatasetError, DataWarning
from lit_collate.loading.plans import Blocks, PlanSampler, Shard, draw_images
from lit_collate.structures.carrier import find_records
from tests.support.datasets import folder_of
from tests.support.lightning import Given, Recorder, Stream, painted_samples, trainer


def one_rare(count=60, common_classes=1):
    labels = [1, *(2 + i % common_classes for i in range(count - 1))]
    target = {"boxes": [[1, 1, 3, 5]]}
    return [
        (torch.zeros(3, 8, 8), {**target, "labels": [label], "image_id": i})
        for i, label in enumerate(labels)
    ]


def drawn(data, epochs):
    loader = data.train_dataloader()
    return Counter(key for _ in range(epochs) for batch in loader for key in batch.ids)


@pytest.mark.parametrize("common_classes", [1, 3, 19])
def test_a_class_in_1_image_of_60_is_drawn_more_often(common_classes):
    samples = one_rare(60, common_classes)
    counts = drawn(Given(train=samples, balance=True, seed=0, size=8, batch_size=99), 8)
    assert counts[0] >= 1.5 * 8 and min(counts.values()) >= 8 and len(counts) == 60


def test_balance_decodes_no_image_of_our_own_datasets(tmp_path, monkeypatch):
    dataset = folder_of(tmp_path / "a", "cat", count=30) + folder_of(tmp_path / "b", "dog", count=1)
    with monkeypatch.context() as patch:
        patch.setattr("lit_collate.io.index.subset.decode", None)
        loader = Given(train=dataset, balance=True, batch_size=99).train_dataloader()
    assert next(iter(loader)).ids.count("dog0") == 4


class Weighted(Given):
    weights = (6, 0, 1, 1)

    def sample_weights(self, dataset):
        return self.weights


def test_sample_weights_are_relative():
    counts = drawn(Weighted(train=one_rare(4), seed=0, size=8), 100)
    assert (counts[0], counts[1], counts.total()) == (300, 0, 400) and 35 < counts[2] < 65


@pytest.mark.parametrize("weights", [[1], [1, 1, 1, -1], [0] * 4, [np.nan] * 4])
def test_wrong_weights_are_refused(weights):
    data = Weighted(train=one_rare(4))
    data.weights = weights
    with pytest.raises(ValueError, match="invalid-argument.*sample_weights"):
        data.train_dataloader()


def test_a_stream_cannot_be_balanced():
    with pytest.raises(ValueError, match="iterable"):
        Given(train=Stream(one_rare()), balance=True).train_dataloader()


def test_every_image_is_drawn_as_often_as_expected():
    rng = np.random.default_rng(0)
    for _ in range(8):
        draws = rng.random(30) * 3
        counts = np.array([np.bincount(draw_images(draws, rng), minlength=30) for _ in range(200)])
        assert (np.abs(counts - draws) < 1.1).all() and (counts.sum(1) == round(draws.sum())).all()
        assert np.abs(counts.mean(0) - draws).max() < 0.2


def test_ranks_share_one_epoch_and_repeats_get_their_own_seeds():
    def epoch(shard):
        sampler = PlanSampler(4, 2, training=True, shard=shard, draws=np.array([5.0, 1, 1, 1]))
        return [draw for plan in sampler for draw in plan.seeded_images()]

    whole = epoch(Shard())
    assert [epoch(Shard(2, rank)) for rank in (0, 1)] == [whole[0::2], whole[1::2]]
    assert len(set(whole)) == 8


CHUNKS = Blocks.of_runs([9, 11] * 10 + [3])


@pytest.mark.parametrize("blocks", [None, CHUNKS], ids=["no blocks", "blocks"])
@pytest.mark.parametrize(("nodes", "per_node"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_each_image_comes_once_per_epoch_on_any_layout(nodes, per_node, blocks):
    ranks, every = nodes * per_node, list(range(203))

    def of_ranks(**options):
        shards = [Shard(ranks, rank) for rank in range(ranks)]
        samplers = [PlanSampler(203, 8, shard=shard, blocks=blocks, **options) for shard in shards]
        assert all(len(one) - one.skip == len(list(one)) for one in samplers)
        return list(map(list, samplers))

    left_out = set()
    for epoch in range(3):
        shares = of_ranks(training=True, epoch=epoch)
        images = [image for plans in shares for plan in plans for image in plan]
        assert len(set(images)) == len(images) == 203 - 203 % ranks
        assert len({tuple(map(len, plans)) for plans in shares}) == 1
        assert of_ranks(training=True, epoch=epoch, skip=2) == [plans[2:] for plans in shares]
        left_out.add(frozenset(every) - set(images))
    assert len(left_out) == (3 if ranks > 1 else 1)
    for equal_steps in (False, True):
        shares = of_ranks(training=False, equal_steps=equal_steps)
        assert [i for plans in shares for one in plans if not one.is_repeat for i in one] == every


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_a_rank_reads_few_blocks_and_its_batches_mix_them(ranks):
    for epoch in range(3):
        plans = PlanSampler(203, 8, training=True, shard=Shard(ranks), epoch=epoch, blocks=CHUNKS)
        read = [set(CHUNKS.of_image[plan.images]) for plan in plans]
        assert len(set().union(*read)) <= 21 / ranks + 2
        assert np.mean([len(blocks) for blocks in read]) > 2
        for step in range(len(read)):  # those that are begun and not finished
            assert len(set().union(*read[:step]) & set().union(*read[step:])) <= 4


@pytest.mark.parametrize("count", [1, 9])
def test_a_rank_that_is_a_step_short_repeats_an_image(count):
    first, second = (
        list(PlanSampler(count, 4, training=False, shard=Shard(2, rank), equal_steps=True))
        for rank in (0, 1)
    )
    assert len(first) == len(second)
    assert [plan.is_repeat for plan in first + second] == [False] * (2 * len(first) - 1) + [True]


@pytest.mark.parametrize("balance", [False, True])
def test_both_frameworks_give_the_same_batches_for_one_seed(balance):
    from fastai_ext import DetectionDataLoaders

    samples = painted_samples(14, count=1)
    options = {"size": 64, "augment": Augment(mosaic=0.5), "balance": balance, "drop_last": True}
    dl = DetectionDataLoaders.from_dsets(
        samples, samples[:2], bs=4, num_workers=0, vocab=list("abc"), device="cpu", **options
    ).train
    fastais, plans = [images for images, _, _ in dl], dl.plans(Shard())
    loader = Given(train=samples, seed=plans.seed, **options).train_dataloader()
    assert list(loader.batch_sampler) == list(plans) and len(loader) == len(dl) == len(fastais)
    for batch, images in zip(loader, fastais):
        assert torch.equal(batch.images, (images * 255).round().byte().as_subclass(torch.Tensor))


def test_fastais_ways_of_seeding_decide_the_order():
    from fastai.torch_core import no_random, set_seed

    from fastai_ext import DetectionDataLoaders

    def epochs():
        dls = DetectionDataLoaders.from_dsets(
            one_rare(12), one_rare(2), size=8, bs=4, num_workers=0, vocab=list("ab")
        )
        return [[key for b in dls.train for key in find_records(*b).ids] for _ in range(2)]

    with no_random(1):
        first = epochs()
    set_seed(1)
    assert epochs() == first != epochs() and first[0] != first[1]


def test_a_prediction_writer_gets_lists_of_positions():
    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
            written.append(batch_indices)

    written = []
    trainer(callbacks=Writer()).predict(Recorder(), Given(predict=one_rare(5)))
    assert written == [[0, 1, 2, 3], [4]]


def test_a_look_at_a_batch_leaves_cuda_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    loader = Given(train=one_rare(4)).train_dataloader()
    assert len(next(iter(loader))) == 4 and not loader.pin_memory


def test_fewer_images_than_ranks_are_refused():
    with pytest.raises(DatasetError, match=r"too-few-images\] 2 .* 3 ranks"):
        len(PlanSampler(2, 2, training=True, shard=Shard(3)))


def test_several_workers_do_not_repeat_a_stream():
    with pytest.warns(DataWarning, match="one-worker.*stream_shards_itself"):
        assert Given(train=Stream(one_rare(4)), num_workers=2).train_dataloader().num_workers == 1


def test_a_balanced_run_resumes(tmp_path):
    def steps(**fit_options):
        saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
        data = Given(train=one_rare(14), balance=True, seed=3, size=8)
        run = trainer(max_epochs=2, callbacks=saving, enable_checkpointing=True)
        run.fit(model := Recorder(), data, **fit_options)
        return [(batch.ids, batch.boxes.tolist()) for batch in model.seen["train"]]

    whole = steps()
    assert steps(ckpt_path=tmp_path / "step=3.ckpt") == whole[3:]
