"""Groups of images that grow as links are found (union-find)."""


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
