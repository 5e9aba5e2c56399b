"""Download the official Pascal VOC archives."""

import hashlib
import http.client
import logging
import os
import shutil
import tarfile
import urllib.request
from collections.abc import Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from urllib.error import HTTPError

from filelock import FileLock

from lit_collate.io.output import remove_partial, writing
from lit_collate.io.parallel import progress_bar
from lit_collate.problems import Code, DatasetError, check_choice

DOWNLOAD_FAILED = Code(
    "download-failed",
    "error",
    meaning="A Pascal VOC archive cannot be fetched or unpacked, or is not the official one.",
    fix="Try again, or pass `mirror=` with another URL or a local folder.",
    raises=DatasetError,
)

HOST = "https://thor.robots.ox.ac.uk/pascal/VOC"
ARCHIVES = {  # the MD5 of each
    "2007": {
        "VOCtrainval_06-Nov-2007.tar": "c52e279531787c972589f7e41ab4ae64",
        "VOCtest_06-Nov-2007.tar": "b6e924de25625d8de591ea690078ad9f",
    },
    "2012": {"VOCtrainval_11-May-2012.tar": "6cd6e144f989b92b3379bac3b3de84fd"},
}
log = logging.getLogger("lit_collate")

Years = str | int | Sequence[str | int]


def as_years(years: Years) -> list[str]:
    names = [str(years)] if isinstance(years, str | int) else [str(year) for year in years]
    for name in names or [""]:
        check_choice("years", name, ARCHIVES)
    return names


def find_year(root: Path, year: str) -> Path | None:
    """Find a year's folder. ``root`` is that folder, the devkit, or the folder around it."""
    name = f"VOC{year}"
    places = [root / "VOCdevkit" / name, root / name, *([root] if root.name == name else [])]
    return next((place for place in places if (place / "Annotations").is_dir()), None)


def download_voc(
    root: str | os.PathLike[str],
    years: Years = "2007",
    *,
    mirror: str | os.PathLike[str] | None = None,
) -> Path:
    """Put Pascal VOC into ``root/VOCdevkit``, unless it is there already, and return ``root``.

    A year's folder appears only once all its archives are checked and unpacked.

    Args:
        root: the folder to download into.
        years: ``"2007"``, ``"2012"`` or both.
        mirror: used instead of the official server, which is often down: a URL or a local folder
            that holds the archives under their official names, or one such archive.

    Example:
        >>> import lit_collate as lc
        >>> root = lc.download_voc("data", years=2007)
        >>> dataset = lc.read_dataset(root, "trainval")
    """
    root = Path(root).expanduser()
    for year in as_years(years):
        if find_year(root, year):
            continue
        staging = root / f".voc{year}-download"  # keeps each whole archive for the next try
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f".voc{year}.lock"):
            if not find_year(root, year):
                source = os.fspath(mirror or HOST)
                log.warning("VOC%s is not in %s yet. Downloading it from %s.", year, root, source)
                _install(root, year, staging, source)
            shutil.rmtree(staging, ignore_errors=True)
    return root


def _install(root: Path, year: str, staging: Path, source: str) -> None:
    target = root / "VOCdevkit" / f"VOC{year}"
    remove_partial(target)
    if target.exists() and any(target.iterdir()):
        raise DOWNLOAD_FAILED.exception(
            f"{target} exists and has no Annotations. Move it away to download there."
        )
    archives = [_obtain(*entry, year, source, root, staging) for entry in ARCHIVES[year].items()]
    with writing(target, folder=True) as partial:
        for archive in archives:
            _unpack(archive, f"VOCdevkit/{target.name}", partial)


def _obtain(name: str, md5: str, year: str, source: str, root: Path, staging: Path) -> Path:
    """Find an archive on the disk or download it, and verify its checksum."""
    remote = "://" in source
    folder = Path(source).parent if os.path.isfile(source) else Path(source)
    places = [staging, root] if remote else [folder, folder / f"voc{year}", root]
    if found := next((place / name for place in places if (place / name).is_file()), None):
        _check(found, md5, str(found))
        return found
    if not remote:
        raise DOWNLOAD_FAILED.exception(
            f"{folder} does not hold {name}. Put it there, or name another mirror."
        )
    urls = [f"{source.rstrip('/')}/{below}{name}" for below in (f"voc{year}/", "")]
    remove_partial(staging / name)
    with writing(staging / name) as partial:
        _download(urls, md5, partial, root)
    return staging / name


def _download(urls: Sequence[str], md5: str, archive: Path, root: Path) -> None:
    failures = []
    for url in urls:
        try:
            _fetch(url, archive)
            _check(archive, md5, url)
            return
        except (OSError, http.client.HTTPException) as error:
            failures.append(f"{url} ({error})")
            if not isinstance(error, HTTPError) or error.code not in (403, 404):
                break
    raise DOWNLOAD_FAILED.exception(
        f"Could not download {' or '.join(failures)}. "
        "Try again, pass mirror= with another URL or a local folder, "
        f"or put {archive.name} into {root}."
    )


def _fetch(url: str, target: Path) -> None:
    with urllib.request.urlopen(url, timeout=60) as response, target.open("wb") as file:
        length = int(response.headers.get("Content-Length") or 0)
        with progress_bar(target.name, total=length or None, unit="B") as bar:
            while chunk := response.read(2**20):
                bar.update(file.write(chunk))
        if file.tell() < length:
            raise DOWNLOAD_FAILED.exception(
                f"{url} ended after {file.tell():,} of {length:,} bytes. "
                "Try again, or pass mirror= with another URL or a local folder."
            )


def _check(archive: Path, md5: str, source: str) -> None:
    with archive.open("rb") as file:
        found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if found != md5:
        raise DOWNLOAD_FAILED.exception(
            f"{source} has the checksum {found}, and the official archive has {md5}. "
            "It is damaged or another file: fetch it again, or name another mirror."
        )


def _unpack(archive: Path, top: str, folder: Path) -> None:
    """Write the plain files below ``top`` into ``folder``: no links, devices or permissions."""
    with tarfile.open(archive) as tar:
        for member in progress_bar(f"Unpacking {archive.name}", tar, unit="file"):
            name = PureWindowsPath(member.name)  # which splits at both kinds of slash
            if name.anchor or ".." in name.parts or not (member.isfile() or member.isdir()):
                raise DOWNLOAD_FAILED.exception(
                    f"{archive} holds the unsafe entry {member.name!r}. Do not use it."
                )
            if name.is_relative_to(top) and (content := tar.extractfile(member)):
                target = folder / PurePosixPath(*name.relative_to(top).parts)
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as file:
                    shutil.copyfileobj(content, file)
