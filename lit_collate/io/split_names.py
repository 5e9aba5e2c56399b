"""Recognise the names of splits, in the names of files and folders."""

import re
from functools import lru_cache

_WORD = r"(train[-_ ]?val(?:id(?:ation)?)?|train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)"
_ROLE = r"(?:obj|images?|imgs?|labels?|annotations?|anns?|data(?:set)?|set|coco|xmls?)"
_IN_NAME = re.compile(rf"(?<![a-z]){_WORD}(?![a-z])")
_FOLDER = re.compile(rf"(?:{_ROLE}[-_ ]?)?{_WORD}[-_ ]?\d*(?:[-_ ]?{_ROLE})?")


def _standard(word: str) -> str:
    if word.startswith("train"):
        return "trainval" if "val" in word else "train"
    return "val" if word.startswith("val") else "test"


def canonical_split(name: str) -> str:
    """Normalise a split's name: ``valid`` and ``Validation`` are ``val``."""
    name = name.strip().lower()
    return _standard(match[1]) if (match := _FOLDER.fullmatch(name)) else name


@lru_cache(maxsize=2**16)
def split_of_folder(folder: str) -> str | None:
    """Find the split that a path names, by its deepest folder like ``valid`` or ``train2017``."""
    matches = (_FOLDER.fullmatch(part.strip()) for part in reversed(folder.lower().split("/")))
    return next((_standard(match[1]) for match in matches if match), None)


def split_of_file(path: str) -> str | None:
    """Find the split of a file that annotates many images, by its name or else its folder."""
    folder, _, name = path.rpartition("/")
    words = _IN_NAME.findall(name.lower())
    return _standard(words[-1]) if words else split_of_folder(folder)
