"""Compare a model's class names with those of the data."""

from collections.abc import Sequence

from torch import nn

from lit_collate.models.adapters.base import unwrap
from lit_collate.models.adapters.hugging_face import is_detector
from lit_collate.structures.classes import CLASSES_DIFFER, UNUSED, is_background, normalise_name

_NAME_THE_LABELS = (
    "A Dataset of your own must then give its labels as names, or list their names in its "
    "attribute classes, background first."
)


def check_same_meaning(of_data: Sequence[str], of_model: Sequence[str]) -> None:
    """Refuse a class that has two labels. A label with two names, maybe synonyms, only warns."""
    if facts := renumbered_class(of_data, of_model):
        raise CLASSES_DIFFER.exception(
            f"{_two_labels(facts)}. Use predict and evaluate, which match classes by name, or "
            f"give the data classes=model.classes. {_NAME_THE_LABELS}"
        )
    for label, (one, other) in enumerate(zip(_plain(of_data), _plain(of_model))):
        if one != other and _is_class(one) and _is_class(other):
            CLASSES_DIFFER.warn(
                f"The label {label} is {one!r} in the data and {other!r} in the model. If they "
                "are not the same class, the scores mean nothing."
            )
            return


def warn_of_retraining(of_data: Sequence[str], of_model: Sequence[str]) -> None:
    if facts := renumbered_class(of_data, of_model):
        CLASSES_DIFFER.warn(
            f"{_two_labels(facts)}, which now learns the data's numbers. To keep what it knows, "
            f"give the data classes=model.classes. {_NAME_THE_LABELS}"
        )


def write_class_names(model: nn.Module, classes: Sequence[str] | None, first_label: int) -> None:
    """Write the class names into a Hugging Face model's config, for ``save_pretrained``."""
    inner = unwrap(model)
    if not classes or not is_detector(inner):
        return
    own, names = inner.config.id2label, dict(enumerate(map(str, classes[first_label:])))
    for number, name in sorted(own.items()):
        if not (is_background(name) and names.get(number, "").startswith(UNUSED)):
            own[number] = names.get(number, f"LABEL_{number}")
    inner.config.label2id = {name: number for number, name in own.items()}


def renumbered_class(of_data: Sequence[str], of_model: Sequence[str]) -> dict[str, object] | None:
    """Find the first class that both lists have, under different labels."""
    known = _plain(of_model)
    label_of = {name: label for label, name in enumerate(known)}
    for label, name in enumerate(_plain(of_data)):
        if _is_class(name) and name in label_of and known[label : label + 1] != [name]:
            return {"name": name, "label": label, "other": label_of[name]}
    return None


def _two_labels(facts: dict[str, object]) -> str:
    text = "The class {name!r} is the label {label} in the data and {other} in the model"
    return text.format_map(facts)


def _plain(names: Sequence[str]) -> list[str]:
    return [normalise_name(str(name)) for name in names]


def _is_class(name: str) -> bool:
    return not is_background(name) and not name.startswith(UNUSED)
