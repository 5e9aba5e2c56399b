"""Groups of linked images (union-find): for all links at once, or as links are found."""

import numpy as np


def connected_components(count: int, pairs: np.ndarray) -> np.ndarray:
    """Number the group of each of ``count`` items, in the order of the groups' first items."""
    firsts = np.arange(count)
    while len(pairs := pairs[firsts[pairs[:, 0]] != firsts[pairs[:, 1]]]):
        ones, others = firsts[pairs].T
        np.minimum.at(firsts, np.maximum(ones, others), np.minimum(ones, others))
        while (firsts[firsts] != firsts).any():
            firsts = firsts[firsts]
    return np.unique(firsts, return_inverse=True)[1]


class DisjointSets:
    """The numbers below ``count``, each at first in a set of its own."""

    def __init__(self, count: int) -> None:
        self._parents = list(range(count))
        self._sizes = [1] * count

    def first(self, item: int) -> int:
        """Give the lowest number in an item's set."""
        parents = self._parents
        while parents[item] != item:
            parents[item] = parents[parents[item]]  # the next search is shorter
            item = parents[item]
        return item

    def merge(self, one: int, other: int) -> None:
        low, high = sorted((self.first(one), self.first(other)))
        if low != high:
            self._parents[high] = low
            self._sizes[low] += self._sizes[high]

    def connected(self, one: int, other: int) -> bool:
        return self.first(one) == self.first(other)

    def size(self, item: int) -> int:
        return self._sizes[self.first(item)]
