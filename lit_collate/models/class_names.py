"""A model's class names against those of the data."""

from collections.abc import Sequence

from lit_collate.core.classes import is_background, normalise_name
from lit_collate.core.problems import batch_error, make_problem, warn_of
from lit_collate.loading.dataset_info import UNUSED


def check_same_meaning(of_data: Sequence[str], of_model: Sequence[str]) -> None:
    """A score is right only if each label means the same to both. Other names may be synonyms."""
    if facts := _renumbered(of_data, of_model):
        raise batch_error("classes-differ", "model's meaning", None, **facts)
    for label, (one, other) in enumerate(zip(_plain(of_data), _plain(of_model))):
        if one != other and _is_class(one) and _is_class(other):
            facts = {"label": label, "one": one, "other": other}
            warn_of(make_problem("classes-differ", "model's names", None, **facts))
            return


def warn_of_retraining(of_data: Sequence[str], of_model: Sequence[str]) -> None:
    if facts := _renumbered(of_data, of_model):
        warn_of(make_problem("classes-differ", "retrained", None, **facts))


def _renumbered(of_data: Sequence[str], of_model: Sequence[str]) -> dict[str, object] | None:
    """The first class that both know, under different labels."""
    known = _plain(of_model)
    label_of = {name: label for label, name in enumerate(known)}
    for label, name in enumerate(_plain(of_data)):
        if _is_class(name) and name in label_of and known[label : label + 1] != [name]:
            return {"name": name, "label": label, "other": label_of[name]}
    return None


def _plain(names: Sequence[str]) -> list[str]:
    return [normalise_name(str(name)) for name in names]


def _is_class(name: str) -> bool:
    return not is_background(name) and not name.startswith(UNUSED)
