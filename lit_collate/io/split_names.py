"""Recognise the names of splits, in the names of files and folders."""

import re
from collections.abc import Collection
from functools import lru_cache

STANDARD_SPLITS = ("train", "trainval", "val", "test")

_WORD = r"(train[-_ ]?val(?:id(?:ation)?)?|train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)"
_ROLE = r"(?:obj|images?|imgs?|labels?|annotations?|anns?|data(?:set)?|set|coco|xmls?)"
_IN_NAME = re.compile(rf"(?<![a-z]){_WORD}(?![a-z])")
_FOLDER = re.compile(rf"(?:{_ROLE}[-_ ]?)?{_WORD}[-_ ]?\d*(?:[-_ ]?{_ROLE})?")
_GENERIC = rf"(?:{_ROLE}|instances|info|createml|metadata|b?box(?:es)?|jpegimages)"
_GENERIC_ENDS = re.compile(rf"^[-_. ]*(?:{_GENERIC}(?:[-_. ]+|$))+|(?:[-_. ]+{_GENERIC})+$")
_LIKE_VAL = ("dev", "development", "eval", "evaluation")
_HOLDOUT = re.compile(r"h[eo]ld[-_ ]?out")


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


@lru_cache(maxsize=2**16)
def split_name(text: str) -> str:
    """Name a split after a file's stem or a folder: ``instances_train_aug`` gives ``train_aug``.

    Unlike `canonical_split` it keeps a number. A name such as ``images`` gives an empty text.
    """
    name = _GENERIC_ENDS.sub("", text.strip().lower()).strip("-_. ")
    if match := _FOLDER.fullmatch(name):
        return _standard(match[1]) + "".join(filter(str.isdecimal, name))
    return name


@lru_cache(maxsize=2**16)
def role_of(name: str) -> str | None:
    """Find the standard split that a split's name mentions: ``val_night`` gives ``val``."""
    return split_of_folder(name) or split_of_file(name)


def other_words(name: str) -> frozenset[str]:
    """List the words and numbers of a split's name, without the word that gives its role."""
    return frozenset(re.findall(r"\d+|[^\W\d_]+", _IN_NAME.sub(" ", name)))


def is_like_val(name: str) -> bool:
    """Whether a name such as ``dev`` means validation where no split is called ``val``."""
    return role_of(name) is None and not other_words(name).isdisjoint(_LIKE_VAL)


def is_held_out(name: str) -> bool:
    """Whether a split's name says that it must not be trained on."""
    return role_of(name) in ("val", "test") or _HOLDOUT.search(name) is not None


def is_other_split(name: str) -> bool:
    """Whether a name is a split's even with no ``train`` beside it, as ``holdout`` is."""
    return name in _LIKE_VAL or _HOLDOUT.fullmatch(name) is not None


def find_split(asked: str, available: Collection[str]) -> str:
    """Find the split that a user means. ``train2017`` is ``train``, unless there are several."""
    for name in (asked.strip().lower(), split_name(asked)):
        if name in available:
            return name
    role = "val" if split_name(asked) in _LIKE_VAL else canonical_split(asked)
    has_others = any(name != role and canonical_split(name) == role for name in available)
    return split_name(asked) if has_others else role
