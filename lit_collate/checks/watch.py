"""When to check and what to say: the part of the validator that both hosts share."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from lit_collate.checks.problems import Problem, listing
from lit_collate.checks.rules import Expectations, faults
from lit_collate.checks.tally import Tally
from lit_collate.checks.view import view
from lit_collate.core.errors import BatchError, DataWarning, check_choice, check_count, plural
from lit_collate.core.geometry import SizeLike, as_size
from lit_collate.models.anatomy import class_count, normalises

_PATIENCE = 10
"""How many batches with no box are checked before that is called a problem."""


@dataclass
class _Loader:
    steps: int = 0
    tally: Tally = field(default_factory=Tally)

    @property
    def waiting(self) -> bool:
        """Empty batches leave the box rules untried, so the next batch is checked too."""
        return self.tally.images > 0 and not self.tally.boxes and self.steps <= _PATIENCE


class Watch:
    def __init__(
        self,
        num_classes: int | None,
        size: SizeLike | None,
        every_n_steps: int | None,
        on_problem: str,
        first_label: int,
    ) -> None:
        check_count("num_classes", num_classes)
        check_count("every_n_steps", every_n_steps)
        check_choice("on_problem", on_problem, ("raise", "warn"))
        self.num_classes, self.size = num_classes, None if size is None else as_size(size)
        self.every_n_steps, self.on_problem, self.first_label = (
            every_n_steps,
            on_problem,
            first_label,
        )
        self.start(None)

    def start(self, model: Any) -> None:
        """Begin a run. What was not given is read off the model."""
        self.expected = Expectations(
            self.num_classes or class_count(model), self.size, self.first_label, normalises(model)
        )
        self._loaders: dict[Hashable, _Loader] = {}
        self._warned: set[str] = set()
        self._reassured = False

    def scheduled(self, loader: Hashable) -> bool:
        """Whether the next batch of a loader is checked whatever earlier ones held."""
        steps = self._loaders[loader].steps if loader in self._loaders else 0
        return not steps or (self.every_n_steps is not None and steps % self.every_n_steps == 0)

    def step(self, loader: Hashable, batch: Any) -> list[Problem] | None:
        """Count a batch, and check it if its turn has come; None if it was not checked."""
        due = self.scheduled(loader)
        state = self._loaders.get(loader) or self._loaders.setdefault(loader, _Loader())
        state.steps += 1
        if not (due or state.waiting) or (seen := view(batch)) is None:
            return None
        state.tally.add(seen)
        problems = faults(seen, self.expected)
        if not problems:
            problems = state.tally.problems()
            if state.steps < _PATIENCE:
                problems = [found for found in problems if found.code != "no-boxes"]
        return problems

    def finish(self) -> None:
        """End a run, which may have been too short to run out of patience."""
        tallies = [state.tally for state in self._loaders.values() if state.tally.images]
        if tallies and not any(tally.boxes for tally in tallies):
            self.report("the batches", tallies[0].problems())

    def report(self, where: str, problems: list[Problem]) -> None:
        """Raise or warn, with all of a batch's problems in one message. A code warns only once."""
        count = plural(len(problems), "problem")
        message = f"BatchValidator found {count} in {where}:\n{listing(problems)}"
        if self.on_problem == "raise" and any(found.severity == "error" for found in problems):
            raise BatchError(message)
        if codes := {found.code for found in problems} - self._warned:
            self._warned |= codes
            warnings.warn(message, DataWarning, stacklevel=2)

    def reassure(self, where: str, loader: Hashable) -> None:
        """Print the run's one line, if all has been well."""
        if self._reassured or self._warned or self._loaders[loader].waiting:
            return
        self._reassured = True
        tally = self._loaders[loader].tally
        counts = f" ({plural(tally.images, 'image')}, {plural(tally.boxes, 'box')})" * bool(
            tally.images
        )
        print(f"BatchValidator: no problems in {where}{counts}.")
