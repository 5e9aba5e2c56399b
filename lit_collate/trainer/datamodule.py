"""The data module to subclass."""

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from PIL import Image
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from lit_collate.core.batch import DetectionBatch
from lit_collate.core.collate import OUTPUTS, DetectionCollate
from lit_collate.core.errors import DatasetError, check_choice, check_count
from lit_collate.core.geometry import Mode, SizeLike, as_size
from lit_collate.data.parallel import parallelism
from lit_collate.data.source import SampleSource
from lit_collate.trainer.alarm import Alarm
from lit_collate.trainer.bookmark import Bookmark
from lit_collate.trainer.loader import ThreadedLoader, TrainLoader
from lit_collate.trainer.prepared import DefaultFlip, Preparation, PreparedDataset, PreparedStream
from lit_collate.trainer.samplers import EvalSampler, Shard, TrainSampler

_SPLITS_OF_STAGE = {
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
}
_TRUE_PRECISIONS = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}
_STATE_VERSION = 1


class DetectionDataModule(LightningDataModule):
    """All four loaders, from one method: write `build_dataset`.

    Args:
        size: an int for a square, or ``(height, width)``.
        mode: ``"letterbox"``, ``"stretch"`` or ``"crop"``.
        batch_size: images a batch, on each rank.
        num_workers: worker processes. None picks processes or threads to suit the machine.
        max_boxes: pad to exactly this many rows, for fixed shapes.
        box_format: as in `DetectionCollate`, like the next three.
        on_bad_box: ``"raise"`` or ``"drop"``.
        per_box: the names of your own per-box fields.
        min_box_size: drop boxes with a side under this many pixels after the resize.
        output: ``"torchvision"`` hands the model ``(images, targets)``, after the transfer.
        cache: keep resized images on disk. For data sets from `read_dataset`.
        drop_last: drop a short last training batch. None does so when ``max_boxes`` is set.
        seed: of the order and the augmentation. None takes torch's, which ``seed_everything`` sets.
        pin_memory: None pins when the Trainer runs on CUDA.
        persistent_workers: keep workers alive between epochs.
        multiprocessing_context: ``"fork"``, ``"spawn"`` or ``"forkserver"``.
        stream_shards_itself: whether an iterable data set divides its samples among workers and
            ranks. If not, it is read by one worker and dealt out to the ranks.

    Example:
        >>> class Fruit(DetectionDataModule):
        ...     classes = ["__background__", "apple"]
        ...
        ...     def build_dataset(self, split):
        ...         return [(torch.zeros(3, 60, 80), [[8, 8, 40, 30]], [1])] * 4
        >>> next(iter(Fruit(size=32, batch_size=2, num_workers=0).train_dataloader()))
        DetectionBatch(images=(2, 3, 32, 32) torch.float32, 2 boxes, extras=[])
    """

    def __init__(
        self,
        size: SizeLike = 320,
        mode: Mode = "letterbox",
        batch_size: int = 16,
        num_workers: int | None = None,
        *,
        max_boxes: int | None = None,
        box_format: str = "xyxy",
        on_bad_box: str = "raise",
        per_box: Sequence[str] = (),
        min_box_size: float = 0.0,
        output: str = "padded",
        cache: bool = False,
        drop_last: bool | None = None,
        seed: int | None = None,
        pin_memory: bool | None = None,
        persistent_workers: bool = True,
        multiprocessing_context: str | None = None,
        stream_shards_itself: bool = False,
    ) -> None:
        super().__init__()
        check_count("batch_size", batch_size)
        check_count("num_workers", num_workers, least=0)
        check_count("seed", seed, least=0)
        check_choice("output", output, OUTPUTS)
        self.size, self.mode, self.output, self.cache = as_size(size), mode, output, cache
        self.batch_size, self.num_workers, self.seed = batch_size, num_workers, seed
        self.drop_last = max_boxes is not None if drop_last is None else drop_last
        self.pin_memory, self.persistent_workers = pin_memory, persistent_workers
        self.multiprocessing_context = multiprocessing_context
        self.stream_shards_itself = stream_shards_itself
        self._collate = DetectionCollate(
            size, mode, max_boxes, box_format, on_bad_box, per_box, min_box_size=min_box_size
        )
        self._datasets: dict[str, Any] = {}
        self._sources: dict[str, SampleSource] = {}
        self._seed = torch.initial_seed() if seed is None else int(seed)
        self._seed_is_shared = False
        self._alarm, self._bookmark = Alarm(), Bookmark()
        # Named primitives only: a bare save_hyperparameters() would capture a subclass's arguments.
        primitives = {
            "size": list(self.size),
            "mode": mode,
            "batch_size": int(batch_size),
            "num_workers": num_workers and int(num_workers),
            "max_boxes": max_boxes and int(max_boxes),
            "box_format": box_format,
            "on_bad_box": on_bad_box,
            "per_box": list(self._collate.per_box),
            "min_box_size": float(min_box_size),
            "output": output,
            "cache": bool(cache),
            "drop_last": drop_last,
            "stream_shards_itself": stream_shards_itself,
        }
        self.save_hyperparameters(primitives)

    def build_dataset(self, split: str) -> Any:
        """The data set of ``"train"``, ``"val"``, ``"test"`` or ``"predict"``; None if absent.

        It may be map-style or iterable, and give samples in any form that the collate takes.
        """
        raise NotImplementedError(f"{type(self).__name__} must define build_dataset(self, split).")

    def train_transforms(self) -> Callable[..., Any] | None:
        """The augmentation, which runs before the resize: any torchvision v2 transform, or None.

        The default is a random horizontal flip. What an override returns replaces it.
        """
        return DefaultFlip()

    def get_dataset(self, split: str) -> Any:
        """What `build_dataset` gives for a split; it is built once."""
        if split not in self._datasets:
            self._datasets[split] = self.build_dataset(split)
        return self._datasets[split]

    @property
    def classes(self) -> list[str] | None:
        """The name of each label, background first: set it here, or on the data set."""
        if "_classes" in vars(self):
            return self._classes
        built = [dataset for dataset in self._datasets.values() if dataset is not None]
        dataset = built[0] if built else self.get_dataset("train")
        return getattr(getattr(dataset, "dataset", dataset), "classes", None)

    @classes.setter
    def classes(self, names: Sequence[str]) -> None:
        self._classes = list(names)

    @property
    def num_classes(self) -> int:
        """The number of classes, with the background."""
        if "_num_classes" in vars(self):
            return self._num_classes
        if self.classes is None:
            raise AttributeError(
                f"{type(self).__name__} does not know its classes. "
                "Set its classes, background first."
            )
        return len(self.classes)

    @num_classes.setter
    def num_classes(self, count: int) -> None:
        self._num_classes = count

    def show_batch(self, split: str = "train") -> Image.Image:
        """A picture of one batch as the model gets it."""
        self.prepare_data()
        return next(iter(self._loader(split, alone=True))).show(classes=self.classes)

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader("train")

    def val_dataloader(self) -> Any:
        return [] if self.get_dataset("val") is None else self._loader("val")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._loader("predict")

    def setup(self, stage: str | None = None) -> None:
        if stage == "fit":
            self._bookmark.load(None)  # a checkpoint's place, if there is one, is loaded after this
        if self.trainer is not None and self.trainer.world_size > 1:
            self._alarm.start()
        for split in _SPLITS_OF_STAGE.get(stage or "", ()):
            self.get_dataset(split)

    def teardown(self, stage: str | None = None) -> None:
        self._alarm.stop()

    def on_exception(self, exception: BaseException) -> None:
        self._alarm.on_exception(exception)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Make the images float, in the Trainer's precision; then call the model's own hook."""
        self._alarm.check()
        trainer = self.trainer
        if isinstance(batch, DetectionBatch):
            precision = str(trainer and trainer.precision)
            batch = batch.to(_TRUE_PRECISIONS.get(precision, torch.float32))
            batch = batch.to_torchvision() if self.output == "torchvision" else batch
        if trainer is None or trainer.lightning_module is None:
            return batch
        return trainer.lightning_module.on_after_batch_transfer(batch, dataloader_idx)

    def save_hyperparameters(self, *args: Any, **kwargs: Any) -> None:
        """As Lightning's, with two changes: nothing is logged, since ``size`` would clash with a
        model's, and paths become strings, since a ``weights_only`` load refuses a Path."""
        super().save_hyperparameters(
            *args, **{"frame": sys._getframe(1), "logger": False, **kwargs}
        )
        for name, value in self.hparams.items():
            if isinstance(value, os.PathLike):
                self.hparams[name] = os.fspath(value)

    def state_dict(self) -> dict[str, Any]:
        classes = None if self.classes is None else [str(name) for name in self.classes]
        place = self._bookmark.state(self.trainer, self.batch_size)
        return {"version": _STATE_VERSION, "classes": classes, "seed": self._seed, "place": place}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["version"] > _STATE_VERSION:
            raise ValueError("The checkpoint comes from a newer lit-collate. Upgrade to open it.")
        self._bookmark.load(state_dict["place"])
        self._seed, saved = state_dict["seed"], state_dict["classes"]
        if saved is None:
            return
        if self.classes is None:
            self.classes = saved
        elif saved != (classes := [str(name) for name in self.classes]):
            raise DatasetError(
                f"The checkpoint was trained on the classes {saved}, and the data now has "
                f"{classes}, so labels would change their meaning. "
                f"Pass classes={saved[1:]}, or load only the weights."
            )

    def _loader(self, split: str, alone: bool = False) -> DataLoader[Any]:
        """``alone`` is for a look at the data: all of it, in this process."""
        dataset, training = self.get_dataset(split), split == "train"
        if dataset is None or (hasattr(dataset, "__len__") and not len(dataset)):
            raise DatasetError(f"{type(self).__name__} has no images for the split {split!r}.")
        trainer = None if alone else self.trainer
        shard = Shard(trainer.world_size, trainer.global_rank) if trainer else Shard()
        if trainer and shard.ranks > 1 and training and not self._seed_is_shared:
            self._seed, self._seed_is_shared = trainer.strategy.broadcast(self._seed), True

        transform = self.train_transforms() if training else None
        prepare = Preparation(self._collate, training, transform)
        prepared: PreparedStream | PreparedDataset
        sampler: Any = None
        drop_last = training and self.drop_last
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            prepared = PreparedStream(
                dataset, prepare, shard, self.batch_size, self._seed, self.stream_shards_itself
            )
        else:
            prepared = PreparedDataset(self._source(split, prepare), prepare)
            sampler = EvalSampler(prepared, shard)
            if training:  # the sampler leaves out a short last batch itself
                sampler = TrainSampler(prepared, shard, self.batch_size, self._seed, drop_last)
                drop_last = False

        options = {
            "batch_size": self.batch_size,
            "sampler": sampler,
            "drop_last": drop_last,
            "collate_fn": prepare.batch,
            # A generator of its own keeps the loader from drawing on the model's random numbers.
            "generator": torch.Generator().manual_seed((self._seed + shard.rank) % 2**63),
            **({} if alone else self._worker_options(prepared)),
        }
        if not training:
            return ThreadedLoader(prepared, **options)
        loader = TrainLoader(prepared, **options)
        loader.begin_pass = self._begin_pass
        return loader

    def _begin_pass(self, loader: TrainLoader) -> tuple[int, int] | None:
        trainer = self.trainer
        if (
            trainer is None
            or trainer.state.fn != "fit"
            or loader not in tree_leaves(trainer.train_dataloader)
        ):
            return None
        return self._bookmark.begin_pass(trainer, self.batch_size)

    def _source(self, split: str, prepare: Preparation) -> Any:
        dataset = self.get_dataset(split)
        if not SampleSource.serves(dataset):
            if self.cache:
                raise ValueError(
                    f"cache=True is keyed on image files, and a {type(dataset).__name__} does not "
                    "name them. Return a data set from read_dataset, or leave the cache off."
                )
            return dataset
        if split not in self._sources:
            # An augmentation such as a crop may need every pixel of a large photograph.
            reduce = not prepare.uses_global_rng
            self._sources[split] = SampleSource(dataset, self.size, self.mode, self.cache, reduce)
        return self._sources[split]

    def _worker_options(self, prepared: PreparedStream | PreparedDataset) -> dict[str, Any]:
        trainer, workers, threads = self.trainer, self.num_workers, 0
        mapped = isinstance(prepared, PreparedDataset)
        if isinstance(prepared, PreparedDataset) and workers is None:
            workers, threads = parallelism(
                prepared.thread_safe, self.cache, trainer.num_devices if trainer else 1
            )
        elif not mapped and not self.stream_shards_itself and (workers or 0) > 1:
            warnings.warn(
                "An iterable data set is read by one worker, since several would repeat its "
                "samples. If it divides them itself, pass stream_shards_itself=True.",
                stacklevel=1,
            )
            workers = 1
        on_cuda = (
            trainer.strategy.root_device.type == "cuda" if trainer else torch.cuda.is_available()
        )
        pin = on_cuda if self.pin_memory is None else self.pin_memory
        return {
            "num_workers": workers or 0,
            "threads": threads,
            "pin_memory": pin,
            "persistent_workers": bool(workers) and mapped and self.persistent_workers,
            "multiprocessing_context": self.multiprocessing_context if workers else None,
        }
