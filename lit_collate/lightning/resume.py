"""Exact resume: a restarted run has the batches, gradients and schedules of an unbroken one."""

import os
from collections.abc import Mapping, Sized
from functools import partial
from typing import Any, NotRequired, Protocol, TypedDict, cast, runtime_checkable

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lit_collate.inputs.datasets import is_stream
from lit_collate.lightning import lightning_private as private
from lit_collate.lightning.lightning_private import Checkpoint
from lit_collate.loading.loaders import EpochPosition, TrainLoader
from lit_collate.loading.ranks import Shard, fingerprint, require_same_on_all_ranks
from lit_collate.problems import Code
from lit_collate.structures.torch_private import COMPILED_PREFIX, tree_leaves
from lit_collate.structures.types import AnyDataset

INEXACT_RESUME = Code(
    "inexact-resume",
    "warning",
    meaning="A run that resumes in the middle of an epoch repeats or misses some of its images.",
    fix="Keep the batch size, the number of ranks and the data. In a data module's own "
    "`state_dict`, `load_state_dict` and `train_dataloader`, call `super()`.",
)

SPLITS_OF_STAGE = {
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
}
_GRADIENTS = "lit_collate_gradients"
_LOADER_STATE = "lit_collate_loader"
_RANDOM_STATE = "lit_collate_random"


class SavedPosition(TypedDict):
    """Where training stands in the data, as checkpoints store it."""

    epoch: int
    batches: int
    images_a_step: int
    images: NotRequired[int | None]
    """The length of the training set."""
    accumulated: NotRequired[int]
    """How many of the ``batches`` came after the last step of the optimizer."""
    is_planned: NotRequired[bool]
    """Absent in releases in which LitData chose the order of its datasets."""
    rect: NotRequired[bool]


class ResumeState:
    """The seed and the position of a run. Together they decide every batch that follows.

    Batches are counted by the Trainer. A loader would also count one that was fetched and then not
    trained on.
    """

    def __init__(self) -> None:
        self.seed = torch.initial_seed()
        self.saved: SavedPosition | None = None
        """The position in a checkpoint, until the first epoch starts."""
        self._given_seed: int | None = None
        self._seed_is_final = self._seed_is_shared = False
        self._epoch: int | None = None
        self._images: int | None = None
        self._rect = False

    def update_seed(self, given: int | None) -> None:
        """Follow the ``seed`` setting, and without one ``seed_everything``, until a run starts."""
        if given != self._given_seed:
            self._given_seed = given
            self.seed = torch.initial_seed() if given is None else int(given)
            self._seed_is_final, self._seed_is_shared = given is not None, False
        is_seeded = os.environ.get("PL_GLOBAL_SEED") == str(torch.initial_seed())
        if is_seeded and not self._seed_is_final:
            self.seed = torch.initial_seed()

    def settle_seed(self, trainer: Trainer) -> None:
        """Keep the seed from now on. Ranks divide one order, so all take the first rank's."""
        self._seed_is_final = True
        if trainer.world_size > 1 and not self._seed_is_shared:
            self.seed, self._seed_is_shared = trainer.strategy.broadcast(self.seed), True

    def position(self, trainer: Trainer | None, batch_size: int) -> SavedPosition | None:
        if trainer is None or self._epoch is None:
            return self.saved
        epoch, batches = self._epoch, private.batches_done(trainer)
        if trainer.is_last_batch and private.is_between_batches(trainer):
            epoch, batches = epoch + 1, 0
        return {
            "epoch": epoch,
            "batches": batches,
            "images_a_step": int(batch_size) * trainer.world_size,
            "images": self._images,
            "accumulated": batches % trainer.accumulate_grad_batches,
            "is_planned": True,
            "rect": self._rect,
        }

    def forget_position(self) -> None:
        self.saved = self._epoch = None

    def reopen_epoch(self, epoch: int) -> None:
        """Stand at the end of an epoch whose batches are all done, in place of the next's start."""
        self.saved, self._epoch = None, epoch

    def load(self, seed: int, position: SavedPosition | None) -> None:
        self.seed, self._seed_is_final = seed, True
        self.saved, self._epoch = position and position.copy(), None

    def warn_of_litdatas_order(self) -> None:
        """For a ``StreamingDataset``, before its first epoch starts."""
        if self.saved is not None and self.saved["batches"] and "is_planned" not in self.saved:
            INEXACT_RESUME.warn(
                "The checkpoint was taken mid-epoch by an earlier lit-collate, which read packs "
                "and streams in another order. This epoch repeats or misses some images."
            )

    def start_epoch(
        self, trainer: Trainer, batch_size: int, images: int | None, rect: bool
    ) -> EpochPosition:
        """Find the epoch whose order to follow, and how many of its batches to skip."""
        saved, self.saved, self._images, self._rect = self.saved, None, images, rect
        if saved is None:
            self._epoch = trainer.current_epoch
            return EpochPosition(self._epoch)
        self._epoch = saved["epoch"]
        images_per_step, before = batch_size * trainer.world_size, saved.get("images")
        changes = []
        if saved["images_a_step"] != images_per_step:
            changes.append(
                f"number of images per step ({saved['images_a_step']}, now {images_per_step})"
            )
        if before is not None and images is not None and before != images:
            changes.append(f"number of training images ({before:,}, now {images:,})")
        if saved.get("rect", False) != rect:
            changes.append(f"rect ({not rect}, now {rect})")
        if changes and saved["batches"]:
            INEXACT_RESUME.warn(
                "The checkpoint was taken mid-epoch, with another "
                f"{' and '.join(changes)}. This epoch repeats or misses some images."
            )
        return EpochPosition(self._epoch, saved["batches"])


@runtime_checkable
class ResumableData(Protocol):
    """One of our data modules. The same Trainer may later be given data of another kind."""

    resume_state: ResumeState

    def get_dataset(self, split: str) -> AnyDataset | None: ...


class ExactRuns(Callback):
    """Checks that all ranks have the same data, and resumes the loop at the data's position.

    A data module saves that position. For a loader that is given to ``fit``, this callback does.

    A stop between two steps of the optimizer would lose the gradients gathered so far. One rank
    saves them. Several ranks, whose gradients differ, train on those batches again.
    """

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._gradients: dict[str, Tensor] = {}
        self._random_state: dict[str, Tensor] = {}
        self._loader_state, self._has_saved_seed = ResumeState(), False
        self._loader: TrainLoader | None = None

    def state_of(self, trainer: Trainer) -> ResumeState:
        data = private.training_source(trainer)
        return data.resume_state if isinstance(data, ResumableData) else self._loader_state

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._reset()
        if stage == "fit":
            self._follow(trainer, private.training_source(trainer))
        data = private.data_module_of(trainer)
        if trainer.world_size > 1 and isinstance(data, ResumableData):
            for split in SPLITS_OF_STAGE.get(stage, ()):
                require_same_on_all_ranks(split, fingerprint(data.get_dataset(split)))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._loader is not None:
            self._loader.find_start = None  # it holds the Trainer

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state, self._random_state = self._random_state, {}
        if "cpu" in state:
            torch.set_rng_state(state["cpu"].cpu())
        if "cuda" in state and pl_module.device.type == "cuda":
            torch.cuda.set_rng_state(state["cuda"].cpu(), pl_module.device)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._follow(trainer, trainer.train_dataloader)  # it may come from a hook

    def _follow(self, trainer: Trainer, loaders: object) -> None:
        """Tell a loader where to start, if it is the only one and no data module does."""
        leaves, has_no_owner = tree_leaves(loaders), self.state_of(trainer) is self._loader_state
        if has_no_owner and len(leaves) == 1 and isinstance(leaves[0], TrainLoader):
            self._loader = leaves[0]
            self._loader.find_start = partial(self._find_start, trainer)
            self._loader.use_shard(Shard(trainer.world_size, trainer.global_rank))
            if trainer.world_size == 1:
                self._loader.split_to_compare = None

    def _find_start(self, trainer: Trainer, loader: TrainLoader) -> EpochPosition | None:
        if loader is not self._loader or trainer.state.status != "running":
            return None
        if self._has_saved_seed and hasattr(loader.seeded, "seed"):
            loader.seeded.seed = self._loader_state.seed
        images = None if is_stream(loader.dataset) else len(cast(Sized, loader.dataset))
        return self._loader_state.start_epoch(
            trainer, loader.batch_size or 1, images, loader.sorts_by_shape
        )

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        checkpoint[_RANDOM_STATE] = self._random_state or _random_state(pl_module.device)
        loader, state = self._loader, self.state_of(trainer)
        position = state.position(trainer, 1 if loader is None else loader.batch_size or 1)
        if loader is not None and position:
            seed = getattr(loader.seeded, "seed", state.seed)  # overfit_batches has no seed
            checkpoint[_LOADER_STATE] = {"seed": seed, "place": position}
        is_accumulating = position and position.get("accumulated")
        if is_accumulating and trainer.world_size == 1 and private.is_between_batches(trainer):
            parameters = _by_plain_name(dict(pl_module.named_parameters())).items()
            own = {name: one.grad for name, one in parameters if one.grad is not None}
            if gradients := self._gradients or own:
                checkpoint[_GRADIENTS] = gradients

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        if trainer.state.fn != "fit":
            return
        self._random_state, state = checkpoint.get(_RANDOM_STATE, {}), self.state_of(trainer)
        is_data_module = state is not self._loader_state
        if (not is_data_module or state.saved is None) and (saved := _saved_state(checkpoint)):
            state.load(saved["seed"], saved["place"])
            self._has_saved_seed = True
        if (position := state.saved) is None:
            if (is_data_module or self._loader is not None) and private.is_mid_epoch(checkpoint):
                INEXACT_RESUME.warn(
                    "The checkpoint was taken mid-epoch and holds no position in the data, so that "
                    "epoch repeats or misses some images. If the data module has its own "
                    "state_dict, load_state_dict or train_dataloader, call super() in them."
                )
            return
        if trainer.world_size == 1:
            self._gradients = _by_plain_name(checkpoint.get(_GRADIENTS, {}))
        position.setdefault("accumulated", position["batches"] % trainer.accumulate_grad_batches)
        replayed = 0 if self._gradients else position["accumulated"]
        position["batches"] -= replayed
        position["accumulated"] -= replayed
        private.set_loop_position(checkpoint, position["epoch"], position["batches"], replayed)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        gradients, self._gradients = self._gradients, {}
        if not gradients:
            return
        for name, parameter in _by_plain_name(dict(pl_module.named_parameters())).items():
            if name in gradients:
                parameter.grad = parameter.detach().clone().copy_(gradients[name])


def _saved_state(checkpoint: Checkpoint) -> Mapping[str, Any] | None:
    """The seed and the position in a checkpoint, whether a loader or a data module had them."""
    states = [checkpoint.get(_LOADER_STATE), *checkpoint.values()]
    return next(
        (s for s in states if isinstance(s, Mapping) and "seed" in s and "place" in s), None
    )


def _random_state(device: torch.device) -> dict[str, Tensor]:
    """The state of the generators from which dropout and a detector's samplers draw."""
    on_device = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return {"cpu": torch.get_rng_state(), **on_device}


def _by_plain_name(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.replace(COMPILED_PREFIX, ""): tensor for name, tensor in tensors.items()}
