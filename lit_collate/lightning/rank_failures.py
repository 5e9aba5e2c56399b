"""Stopping every rank with the message of the one that failed.

When one rank raises, the others are usually waiting in a collective, and cannot be told through
another. So the message goes through the process group's store, where a thread on each rank listens.
"""

import contextlib
import itertools
import json
import os
import sys
import threading
import time

from torch import distributed

from lit_collate.checks.loader_errors import is_stacking_error
from lit_collate.problems.errors import BatchError, CodedError
from lit_collate.problems.messages import SampleRef, add_to_message
from lit_collate.structures.torch_private import default_store

_POLL_SECONDS = 0.25
_DELIVERY_SECONDS = 3.0
_GRACE_SECONDS = 20.0
_runs = itertools.count()


class RankFailureMonitor:
    """Does nothing on one rank. Every rank must start and stop its monitors in the same order."""

    def __init__(self) -> None:
        self._failure: BatchError | None = None
        self._thread: threading.Thread | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return RankFailureMonitor, ()

    def start(self) -> None:
        self.stop()
        self._failure = None
        if distributed.is_available() and distributed.is_initialized():
            self._rank, self._ranks = distributed.get_rank(), distributed.get_world_size()
            store = default_store()
            self._store = distributed.PrefixStore(f"lit-collate-{next(_runs)}", store)
            self._stopping = threading.Event()
            self._thread = threading.Thread(
                target=self._listen, name="lit-collate-rank-monitor", daemon=True
            )
            self._thread.start()

    def stop(self) -> None:
        if self._thread is not None:
            self._stopping.set()
            self._thread.join(_DELIVERY_SECONDS)
            self._thread = None

    def check(self) -> None:
        """Raise if another rank has failed."""
        if self._failure is not None:
            raise self._failure

    def on_exception(self, error: BaseException) -> None:
        """Tell the others of a fault in the data. If another rank failed first, add its message."""
        if self._thread is None:
            return
        self.stop()
        if self._failure is not None:
            if not isinstance(error, BatchError):
                add_to_message(error, str(self._failure))
        elif isinstance(error, CodedError) or is_stacking_error(error):
            with contextlib.suppress(RuntimeError):  # the rank that hosts the store has gone
                self._store.set("message", _encode(error, self._rank))
                # This rank may host the store, so it stays until the others have read the message.
                deadline = time.monotonic() + _DELIVERY_SECONDS
                readers = self._store.add("readers", 1)
                while readers < self._ranks and time.monotonic() < deadline:
                    time.sleep(0.05)
                    readers = self._store.add("readers", 0)

    def _listen(self) -> None:
        with contextlib.suppress(RuntimeError):
            while self._failure is None and not self._stopping.wait(_POLL_SECONDS):
                if self._store.check(["message"]):
                    self._failure = _decode(self._store.get("message"))
                    self._store.add("readers", 1)
        # Gloo fails the collective when the peer exits. NCCL waits for its timeout, out of
        # Python's reach, so a rank that has not stopped by now is ended.
        if self._failure is not None and not self._stopping.wait(_GRACE_SECONDS):
            print(f"BatchError: {self._failure}", file=sys.stderr, flush=True)
            os._exit(1)


def _encode(error: BaseException, rank: int) -> str:
    code, sample = (error.code, error.sample) if isinstance(error, CodedError) else (None, None)
    return json.dumps([f"Rank {rank} stopped the run: {error}", code, sample], default=str)


def _decode(data: bytes) -> BatchError:
    message, code, sample = json.loads(data)
    return BatchError(message, code=code, sample=sample and SampleRef(*sample))
