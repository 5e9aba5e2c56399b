"""Choose the images to hold out for validation, so that related images stay on one side."""

import hashlib
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from lit_collate.io.locate.paths import folder_of, stem_of
from lit_collate.io.seen_images import SeenImages
from lit_collate.io.similarity.links import Links, Relation
from lit_collate.io.similarity.series import natural_key

Labels = Sequence[Collection[Hashable]]
"""The classes that each image has boxes of."""


class Side(IntEnum):
    """Where an image is already known to be, from a model's record or from the files."""

    UNKNOWN = 0
    TRAIN = 1
    VAL = 2


class HeldOut(NamedTuple):
    mask: np.ndarray
    """For each image, whether it is in validation."""
    note: str = ""
    """What to tell the user, once, if the groups allowed no good split."""


def sides_in(seen: SeenImages, keys: Iterable[int | None]) -> np.ndarray:
    """Give the `Side` that each image had in the training of a model."""
    sides = {None: Side.UNKNOWN, False: Side.TRAIN, True: Side.VAL}
    return np.array([sides[seen.is_held_out(key)] for key in keys], int)


def names_of(paths: Sequence[str]) -> list[str]:
    """Name each file by its stem, with its folder if that stem repeats.

    The paths start at the dataset's folder, so that the names are the same on every machine.
    """
    stems = list(map(stem_of, paths))
    counts = Counter(stems)
    return [s if counts[s] == 1 else f"{folder_of(path)}/{s}" for s, path in zip(stems, paths)]


def _draw(name: str, seed: int) -> float:
    """Hash a name to a number in 0..1, so that adding files moves no image to another split.

    Roboflow's augmented copies of an image share the part before ``.rf.``, and so their number.
    """
    key = f"{seed}:{name.partition('.rf.')[0]}".encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) / 2**64


def hold_out_by_names(names: Sequence[str], share: float, seed: int) -> np.ndarray:
    """Split as the releases without groups did. Their models keep that split."""
    draws = np.array([_draw(name, seed) for name in names])
    chosen = draws < share
    if chosen.all() and share > 0.5:
        chosen[draws.argmax()] = False
    elif chosen.all() or not chosen.any():
        chosen = np.arange(len(names)) == draws.argmin()
    return chosen


def hold_out(
    names: Sequence[str],
    links: Links,
    labels: Labels,
    share: float,
    seed: int,
    known: np.ndarray | None = None,
) -> HeldOut:
    """Hold out each group whose first name draws a number under ``share``.

    Groups then change sides only to keep each class in training, and validation of a usable size.

    Args:
        names: each image's name, as `names_of` gives it.
        links: what connects the images to groups.
        labels: each image's classes.
        share: the share of the images to hold out.
        seed: picks another split.
        known: each image's `Side`. An image that has one keeps it, and its group follows.
    """
    sides = _follow_known(np.zeros(len(names), int) if known is None else known, links)
    if share == 0 or len(names) < 2 or sides.all():
        return HeldOut(sides == Side.VAL)
    groups = _free_groups(names, links, sides, seed)
    split = _Split(sides == Side.VAL, labels, share)
    split.take_drawn(groups)
    split.keep_classes(groups)
    split.fill(groups)
    largest = max(groups, key=lambda group: group.size)
    is_nearly_all = len(names) - largest.size < max(1, len(names) // 20)
    needs_run = is_nearly_all and split.size < split.least
    if needs_run and (run := _run(largest.images, names, links, split, seed)):
        split.move(run, to_val=True)
        return HeldOut(
            split.mask,
            f"{largest.size:,} of the {len(names):,} images form one group, as the frames of one "
            "video do, so a run of consecutive names is held out. It resembles the training "
            "images, and its score may be too high. group_by= names other groups.",
        )
    split.fill_anyhow([group for group in groups if group is not largest or group.size == 1])
    lost = sum(count == 0 for count in split.trained.values())
    note = (
        f"The groups allow no split that trains on every class: {lost:,} of them can be found "
        "only in validation. Add images, or name smaller groups with group_by=."
    )
    return HeldOut(split.mask, note if lost else "")


def _follow_known(known: np.ndarray, links: Links) -> np.ndarray:
    """Give an image the side of its closest relative that has one. If they differ, it trains."""
    sides = np.array(known)
    for relation in Relation if sides.any() else ():
        groups = links.groups(relation)
        for side in (Side.TRAIN, Side.VAL):
            sides[(sides == Side.UNKNOWN) & np.isin(groups, groups[sides == side])] = side
    return sides


@dataclass(slots=True)
class _Group:
    images: list[int]
    """In the order of their names."""
    draw: float

    @property
    def size(self) -> int:
        return len(self.images)


def _free_groups(names: Sequence[str], links: Links, sides: np.ndarray, seed: int) -> list[_Group]:
    """List the groups that have no side yet, from the lowest draw to the highest."""
    members: dict[int, list[int]] = {}
    free = np.flatnonzero(sides == Side.UNKNOWN)
    for image, number in zip(free.tolist(), links.groups()[free].tolist()):
        members.setdefault(number, []).append(image)
    for images in members.values():
        if len(images) > 1:
            images.sort(key=lambda image: natural_key(names[image]))
    groups = [_Group(images, _draw(names[images[0]], seed)) for images in members.values()]
    return sorted(groups, key=lambda group: group.draw)


class _Split:
    """A split in the making. Its methods take the groups from the lowest draw to the highest."""

    def __init__(self, mask: np.ndarray, labels: Labels, share: float) -> None:
        self.mask, self.labels, self.share = mask, labels, share
        self.size = int(mask.sum())
        self.least = max(1, int(len(mask) * share / 4))
        self.most = max(1, len(mask) * min(2 * share, (1 + share) / 2))
        self.trained = self.classes_of(np.flatnonzero(~mask).tolist())
        """The number of training images of each class."""

    def classes_of(self, images: list[int]) -> Counter[Hashable]:
        return Counter(label for image in images for label in set(self.labels[image]))

    def last_classes(self, images: list[int]) -> list[Hashable]:
        """List the classes that no training image but these has."""
        return [label for label, n in self.classes_of(images).items() if n == self.trained[label]]

    def holds(self, group: _Group) -> bool:
        return bool(self.mask[group.images[0]])

    def move(self, images: list[int], to_val: bool) -> None:
        self.mask[images] = to_val
        self.size += len(images) if to_val else -len(images)
        (self.trained.subtract if to_val else self.trained.update)(self.classes_of(images))

    def take_drawn(self, groups: list[_Group]) -> None:
        """Hold out the groups that drew a low number, unless they make validation too large."""
        drawn = [group for group in groups if group.draw < self.share]
        if sum(group.size for group in drawn) + self.size == len(self.mask):
            drawn = drawn[:-1] if self.share > 0.5 else []
        self.move([group.images[0] for group in drawn if group.size == 1], to_val=True)
        for group in drawn:
            if group.size > 1 and self.size + group.size <= self.most:
                self.move(group.images, to_val=True)

    def keep_classes(self, groups: list[_Group]) -> None:
        """Give a few small groups back to training, so that it has every class."""

        def missing(group: _Group) -> int:
            return sum(self.trained[label] == 0 for label in self.classes_of(group.images))

        held = filter(self.holds, reversed(groups)) if 0 in self.trained.values() else ()
        for group in sorted(held, key=lambda group: (-missing(group), group.size)):
            if missing(group):
                self.move(group.images, to_val=False)

    def fill(self, groups: list[_Group]) -> None:
        """Add to a validation split that is too small the next groups that training can spare."""
        for group in groups:
            if self.size >= self.least:
                return
            fits = not self.holds(group) and self.size + group.size <= self.most
            if fits and not self.last_classes(group.images):
                self.move(group.images, to_val=True)

    def fill_anyhow(self, groups: list[_Group]) -> None:
        """Add a group that is too large. Only an empty split takes a class from training."""
        rest = [one for one in groups if not self.holds(one)] if self.size < self.least else []
        if rest:
            best = min(rest, key=lambda group: (len(self.last_classes(group.images)), group.size))
            if not self.size or not self.last_classes(best.images):
                self.move(best.images, to_val=True)


def _run(
    frames: list[int], names: Sequence[str], links: Links, split: _Split, seed: int
) -> list[int]:
    """Choose consecutive frames. The run ends where the seed says, or as near as it can.

    Copies are separated only if there are no other images to hold out. Else there is no run.
    """
    count = len(frames)
    wanted = min(max(1, round(len(names) * split.share) - split.size), count - 1)
    end = count if seed == 0 else wanted + round(_draw("", seed) * (count - wanted))
    order = np.array(frames)
    for relation in (Relation.IDENTICAL, Relation.COPY):  # put each copy behind its original
        _, first, number = np.unique(
            links.groups(relation)[order], return_index=True, return_inverse=True
        )
        order = order[np.argsort(first[number], kind="stable")]
    first_loss = _first_loss(order.tolist(), split)
    last_resorts = (Relation.IDENTICAL, None) if count == len(names) else ()
    for relation in (Relation.OVERLAP, Relation.COPY, *last_resorts):
        groups = order if relation is None else links.groups(relation)[order]
        starts, stops = _runs_between(groups, wanted)
        sizes, distances, loses = stops - starts, abs(stops - end), first_loss[starts] <= stops
        usable = (sizes < count) & (sizes <= max(split.most, count / 2))
        if relation == Relation.OVERLAP:
            usable &= ~loses & (np.maximum(abs(sizes - wanted), distances) <= wanted / 2)
        if usable.any():
            best = np.lexsort([distances, sizes < wanted / 2, loses, ~usable])[0]
            return order[starts[best] : stops[best]].tolist()
    return []


def _runs_between(groups: np.ndarray, wanted: int) -> tuple[np.ndarray, np.ndarray]:
    """Give the starts and stops of the runs of about ``wanted`` frames that cut no group."""
    positions = np.arange(len(groups))
    last = np.zeros(groups.max() + 1, int)
    np.maximum.at(last, groups, positions)
    stops = 1 + np.flatnonzero(np.maximum.accumulate(last[groups]) == positions)
    cuts = np.append(0, stops)
    nearest = np.searchsorted((cuts[:-1] + cuts[1:]) / 2, stops - wanted)
    return cuts[np.minimum(nearest, np.arange(len(stops)))], stops


def _first_loss(frames: list[int], split: _Split) -> np.ndarray:
    """For each start, give the first stop at which a run would take a class from training."""
    first: dict[Hashable, int] = {}
    last: dict[Hashable, int] = {}
    for position, frame in enumerate(frames):
        for label in split.labels[frame]:
            first.setdefault(label, position)
            last[label] = position
    stops = np.full(len(frames), len(frames) + 1)
    for label in split.last_classes(frames):
        stops[first[label]] = min(stops[first[label]], last[label] + 1)
    return np.minimum.accumulate(stops[::-1])[::-1]
