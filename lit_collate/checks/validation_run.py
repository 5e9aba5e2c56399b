"""When to check and what to say: the part of the validator that both hosts share."""

import warnings
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import get_args

from lit_collate.checks.batch_forms import inspect_batch
from lit_collate.checks.box_counts import BoxCounts
from lit_collate.checks.rules import Expectations, find_problems
from lit_collate.core.arguments import check_choice, check_count
from lit_collate.core.errors import DataWarning
from lit_collate.core.geometry import SizeLike, as_size
from lit_collate.core.problems import Problem, error_for, list_problems
from lit_collate.core.types import OnProblem
from lit_collate.core.wording import plural
from lit_collate.models.adapters import find_adapter

_MAX_EMPTY_BATCHES = 10
"""How many batches with no box are checked before that is called a problem."""


@dataclass
class _LoaderState:
    steps: int = 0
    counts: BoxCounts = field(default_factory=BoxCounts)

    @property
    def waiting_for_boxes(self) -> bool:
        """Empty batches leave the box rules untried, so the next batch is checked too."""
        only_empty = self.counts.images > 0 and not self.counts.boxes
        return only_empty and self.steps <= _MAX_EMPTY_BATCHES


class ValidationRun:
    """A validator's state over one fit, test or prediction. A loader is known by any key."""

    def __init__(
        self,
        num_classes: int | None,
        size: SizeLike | None,
        every_n_steps: int | None,
        on_problem: OnProblem,
        first_label: int,
    ) -> None:
        check_count("num_classes", num_classes)
        check_count("every_n_steps", every_n_steps)
        check_choice("on_problem", on_problem, get_args(OnProblem))
        self.num_classes = num_classes
        self.size = None if size is None else as_size(size)
        self.every_n_steps = every_n_steps
        self.on_problem = on_problem
        self.first_label = first_label
        self.start(None)

    def start(self, model: object) -> None:
        """Begin a run. What was not given is read off the model."""
        adapter = find_adapter(model)
        self.expected = Expectations(
            self.num_classes or (adapter.num_classes if adapter else None),
            self.size,
            self.first_label,
            normalises=adapter is not None and adapter.normalises,
        )
        self._loaders: dict[Hashable, _LoaderState] = defaultdict(_LoaderState)
        self._warned: set[str] = set()
        self._logged_success = False

    def is_scheduled(self, loader: Hashable) -> bool:
        """Whether the next batch of a loader is checked, whatever earlier ones held."""
        steps = self._loaders[loader].steps
        return steps == 0 or (self.every_n_steps is not None and steps % self.every_n_steps == 0)

    def step(self, loader: Hashable, batch: object) -> list[Problem] | None:
        """Count a batch, and check it if its turn has come; None if it was not checked."""
        scheduled = self.is_scheduled(loader)
        state = self._loaders[loader]
        state.steps += 1
        if not (scheduled or state.waiting_for_boxes) or (view := inspect_batch(batch)) is None:
            return None
        state.counts.add(view)
        if problems := find_problems(view, self.expected):
            return problems
        problems = state.counts.problems()
        if state.steps < _MAX_EMPTY_BATCHES:
            return [problem for problem in problems if problem.code != "no-boxes"]
        return problems

    def finish(self) -> None:
        """End a run, which may have had too few batches to report ``no-boxes`` on the way."""
        counts = [state.counts for state in self._loaders.values() if state.counts.images]
        if counts and not any(count.boxes for count in counts):
            self.report("the batches", counts[0].problems())

    def report(self, where: str, problems: list[Problem]) -> None:
        """Raise or warn, with all of a batch's problems in one message. A code warns only once."""
        count = plural(len(problems), "problem")
        message = f"BatchValidator found {count} in {where}:\n{list_problems(problems)}"
        if self.on_problem == "raise" and any(problem.severity == "error" for problem in problems):
            raise error_for(problems, message)
        if new_codes := {problem.code for problem in problems} - self._warned:
            self._warned |= new_codes
            warnings.warn(message, DataWarning, stacklevel=2)

    def log_success(self, where: str, loader: Hashable) -> None:
        """Print the run's one line, if all has been well."""
        state = self._loaders[loader]
        if self._logged_success or self._warned or state.waiting_for_boxes:
            return
        self._logged_success = True
        if state.counts.images:
            where += (
                f" ({plural(state.counts.images, 'image')}, {plural(state.counts.boxes, 'box')})"
            )
        print(f"BatchValidator: no problems in {where}.")
