"""Long work over many images: on threads, with a progress bar."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm.auto import tqdm

from lit_collate.core.cpu_count import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")
_MAX_THREADS = 8
_CHUNK = 128
"""How many results may wait in memory."""


def map_with_progress(
    work: Callable[[Item], Result], items: Sequence[Item], title: str
) -> Iterator[Result]:
    pool = ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS), thread_name_prefix="lit-collate")
    with pool, tqdm(desc=title, total=len(items), leave=False, unit="image") as bar:
        for start in range(0, len(items), _CHUNK):
            for result in pool.map(work, items[start : start + _CHUNK]):
                bar.update()
                yield result
