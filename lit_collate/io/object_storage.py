"""Read files from object storage, and keep a stream's chunks in a cache of limited size."""

import hashlib
import os
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, TypeGuard

from lit_collate.io.cache_folder import (
    CHUNK_SECONDS,
    all_chunks,
    chunks_folder,
    chunks_in,
    lock_of,
    make_room,
    open_in_use,
    remove_oldest,
    was_used,
)
from lit_collate.io.locate.file_index import UNREADABLE_DATASET
from lit_collate.problems import DatasetError, import_extra

INDEX = "index.json"
"""LitData's list of a dataset's chunks."""
CHECKSUM = "crc32"
"""The key that a pack adds to each chunk in that list."""

_S3 = "s3://"
_open_indexes: dict[Path, BinaryIO] = {}
"""They stay open while this process runs, so that no other one removes them."""


def is_url(path: object) -> TypeGuard[str]:
    return isinstance(path, str) and path.startswith(_S3)


def read_file(folder: str | os.PathLike[str], name: str) -> bytes | None:
    """Read a small file of a folder on a disk or in a bucket. None if there is no such file."""
    if not is_url(folder):
        return path.read_bytes() if (path := Path(folder, name)).is_file() else None
    client = import_extra("boto3", "litdata").Session().client
    errors = import_extra("botocore.exceptions", "litdata")
    bucket, _, key = f"{folder}/{name}".removeprefix(_S3).partition("/")
    try:
        return client("s3").get_object(Bucket=bucket, Key=key)["Body"].read()
    except (errors.ClientError, errors.BotoCoreError) as error:
        if isinstance(error, errors.ClientError) and error.response["Error"]["Code"] == "NoSuchKey":
            return None
        raise UNREADABLE_DATASET.exception(
            f"{folder}/{name} cannot be read ({error}). Check the bucket's name, and the AWS "
            "credentials and AWS_ENDPOINT_URL in the environment."
        ) from error


def folder_for_chunks(url: str) -> Path:
    """Give the local folder for a split's chunks, with its index. Each packing has its own."""
    if (index := read_file(url, INDEX)) is None:
        raise UNREADABLE_DATASET.exception(f"{url}/{INDEX} is missing. Upload the whole pack.")
    folder = chunks_folder() / hashlib.sha256(os.fsencode(url) + index).hexdigest()[:32]
    folder.mkdir(parents=True, exist_ok=True)
    with lock_of(path := folder / INDEX):
        if not path.exists():
            _partial(path).write_bytes(index)
            _partial(path).replace(path)
        if path in _open_indexes:
            _open_indexes[path].close()
        _open_indexes[path] = open_in_use(path)
    return folder


def checksum(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


@dataclass(frozen=True)
class ChunkCache:
    """The local copies of a stream's chunks, which all of a machine's ranks and workers share.

    When they exceed ``max_bytes``, those that were used longest ago are removed. All packs share
    one limit, and the bound of the cache folder applies too.
    """

    url: str
    folder: Path
    max_bytes: int
    download: Callable[[str, BinaryIO], None]
    _ahead: dict[str, threading.Thread] = field(default_factory=dict)

    def fetch(self, name: str, expected_checksum: int | None) -> None:
        """Make sure that a chunk is here. Only one thread or process downloads it."""
        if was_used(path := self.folder / name, CHUNK_SECONDS / 2):
            return
        with lock_of(path):
            is_new = not path.exists()
            if is_new:
                self._download(path, expected_checksum)
            path.touch()
        if is_new and self.folder.parent == chunks_folder():
            remove_oldest(all_chunks(), self.max_bytes, path)
            make_room(path)
        elif is_new:  # a user's own stream has a folder of its own
            remove_oldest(chunks_in(self.folder), self.max_bytes, path)

    def fetch_ahead(self, name: str, expected_checksum: int | None) -> None:
        """Start to download a chunk. A failure is raised only once the chunk is needed."""

        def fetch() -> None:
            with suppress(DatasetError, OSError):
                self.fetch(name, expected_checksum)

        is_started = name in self._ahead and self._ahead[name].is_alive()
        if not is_started and not was_used(self.folder / name, CHUNK_SECONDS / 2):
            thread = threading.Thread(target=fetch, name="lit-collate-fetch", daemon=True)
            self._ahead[name] = thread
            thread.start()

    def _download(self, path: Path, expected_checksum: int | None) -> None:
        url, partial = f"{self.url}/{path.name}", _partial(path)
        try:
            with partial.open("wb") as file:
                self.download(url, file)
        except Exception as error:  # each storage has errors of its own
            partial.unlink(missing_ok=True)
            raise UNREADABLE_DATASET.exception(
                f"{url} cannot be copied to {self.folder} ({error}). Check that the server "
                "runs, that the upload is complete, and that the disk has room."
            ) from error
        if expected_checksum not in (None, checksum(partial)):
            partial.unlink()
            raise UNREADABLE_DATASET.exception(
                f"{url} is damaged, or comes from another packing than its {INDEX}. Upload the "
                "whole pack, and then start the run again."
            )
        partial.replace(path)


def _partial(path: Path) -> Path:
    """The name is fixed, so the next download overwrites what a killed run has left."""
    return path.with_name(f"{path.name}.partial")
