"""When a validator checks and what it reports: the part that Lightning and fastai share."""

import contextlib
import math
import warnings
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, get_args

from torch import Tensor, nn
from torch.utils.data import default_collate

from lit_collate.checks.dataset_checks import DatasetChecks
from lit_collate.checks.detector_watch import DetectorWatch
from lit_collate.checks.expectations import Expectations
from lit_collate.checks.model_rules import StageSummary, stage_mismatches
from lit_collate.checks.options import CheckOptions
from lit_collate.checks.rules import BatchCounts, find_problems, has_error
from lit_collate.checks.sample_rules import UNLESS_CONVERTED
from lit_collate.inputs.batch_forms import inspect_batch
from lit_collate.inputs.batch_view import NOT_CHECKED, BatchView
from lit_collate.problems import (
    Code,
    CodedError,
    DataWarning,
    Problem,
    add_to_message,
    check_choice,
    check_count,
    error_for,
    list_problems,
    plural,
)
from lit_collate.structures.geometry import SizeLike
from lit_collate.structures.types import BoxFormat, OnProblem

LOSS_NOT_FINITE = Code(
    "loss-not-finite",
    "error or warning",
    meaning="The loss is NaN or infinite.",
    fix="Fix any problem that the message lists for the batch. If there is none, lower the "
    "learning rate, warm it up, or clip the gradients.",
)

_MAX_EMPTY_BATCHES = 10
"""How many batches with no box are checked before that is called a problem."""
_MAX_IDS = 64


class Step(NamedTuple):
    """One loader's batch, on its way into the model."""

    stage: str
    number: int
    batch: object
    loader: object = None
    key: Hashable = 0
    """Which of the stage's loaders it is."""
    loader_count: int = 1

    @property
    def place(self) -> str:
        """The loader's name in messages."""
        return f"{self.stage} loader {self.key!r}" if self.key else self.stage

    @property
    def split(self) -> str:
        """`place`, with the sanity check counted as validation, whose loader it uses."""
        return self.place.replace("sanity check", "validation")

    @property
    def where(self) -> str:
        """The batch's name in messages."""
        where = f"{self.stage} batch {self.number}"
        return f"{where} of loader {self.key!r}" if self.key else where


@dataclass
class _LoaderState:
    steps: int = 0
    counts: BatchCounts = field(default_factory=BatchCounts)
    dataset_is_checked: bool = False

    @property
    def is_undecided(self) -> bool:
        """Whether the next batch is checked too, since those so far had no boxes or no contrast."""
        only_empty = self.counts.labelled > 0 and not self.counts.boxes
        return (only_empty or self.counts.has_one_blank_image) and self.steps <= _MAX_EMPTY_BATCHES


class ValidationRun:
    """A validator's state over one fit, test or prediction."""

    def __init__(
        self,
        num_classes: int | None,
        size: SizeLike | None,
        every_n_steps: int | None,
        on_problem: OnProblem,
        first_label: int,
        box_format: BoxFormat | None = None,
        ignore: Collection[str] = (),
    ) -> None:
        self.options = CheckOptions.of(num_classes, size, first_label, box_format, ignore)
        check_count("every_n_steps", every_n_steps)
        check_choice("on_problem", on_problem, get_args(OnProblem))
        self.every_n_steps, self.on_problem = every_n_steps, on_problem
        self._model_id: int | None = None
        self._training: StageSummary | None = None
        self._watch = DetectorWatch(None)
        self.start(None)

    def start(self, model: nn.Module | None, goes_straight_in: bool = False) -> None:
        """Begin a run. A test is still compared with the training of the same model.

        Args:
            model: the framework's model, with any detector somewhere inside it.
            goes_straight_in: whether the detector is known to get each batch unconverted.
        """
        self._watch.stop()
        self._watch = DetectorWatch(model)
        expected = Expectations.of(self.options, model)
        self.expected = replace(expected, goes_straight_in=goes_straight_in)
        if id(model) != self._model_id:
            self._model_id, self._training = id(model), None
        self._evaluation: dict[str, StageSummary] = {}
        self._datasets = DatasetChecks(self.options)
        self._loaders: dict[str, _LoaderState] = defaultdict(_LoaderState)
        self._warned: set[str] = set()
        self._logged_success = False

    def forget_training(self) -> None:
        self._training = None

    def is_first(self, step: Step) -> bool:
        return self._loaders[step.place].steps == 0

    def is_scheduled(self, step: Step) -> bool:
        """Whether this batch is checked, whatever earlier ones held."""
        steps = self._loaders[step.place].steps
        return steps == 0 or (self.every_n_steps is not None and steps % self.every_n_steps == 0)

    def check(self, step: Step, other_loaders: Mapping[str, object]) -> list[Problem] | None:
        """Count a batch, and check it if its turn has come; None if it was not checked."""
        state = self._loaders[step.place]
        is_due = self.is_scheduled(step) or state.is_undecided
        state.steps += 1
        if not is_due:
            return None
        view = inspect_batch(step.batch, self.options.box_format)
        expected = self._expected_of(step, view)
        state.counts.add(view)
        problems = self._batch_problems(step, view, expected)
        if in_doubt := [problem for problem in problems if problem.cause == UNLESS_CONVERTED]:
            problems = [problem for problem in problems if problem not in in_doubt]
            self._watch.start(view, in_doubt, partial(self.report, step.where))
        if state.steps == 1:
            problems += self.options.select(self._stage_problems(step, view))
        if has_error(problems):
            return problems
        counted = state.counts.problems()
        if state.steps < _MAX_EMPTY_BATCHES or not expected.training:
            counted = [problem for problem in counted if problem.code != "no-boxes"]
        if view.has_boxes and not state.dataset_is_checked:
            state.dataset_is_checked = True
            loaders = {**other_loaders, step.split: step.loader}
            counted += self._datasets.check(loaders, step.split, expected, 1 / step.loader_count)
        return problems + self.options.select(counted)

    def finish(self) -> None:
        """End a run, which may have had too few batches to report ``no-boxes`` on the way."""
        self._watch.stop()
        counts = [state.counts for state in self._loaders.values() if state.counts.labelled]
        if counts and not any(count.boxes for count in counts):
            self.report("the batches", self.options.select(counts[0].problems()))

    def report(self, where: str, problems: list[Problem]) -> None:
        """Raise or warn, with all of a batch's problems in one message. Each code warns once."""
        count = plural(len(problems), "problem")
        message = f"BatchValidator found {count} in {where}:\n{list_problems(problems)}"
        if self.on_problem == "raise" and has_error(problems):
            raise error_for(problems, message)
        if new_codes := {problem.code for problem in problems} - self._warned:
            self._warned |= new_codes
            code = next(problem.code for problem in problems if problem.code in new_codes)
            warnings.warn(DataWarning(message, code=code), stacklevel=2)

    def log_success(self, step: Step) -> None:
        """Print one line for the run, if no problem has been found."""
        counts = self._loaders[step.place].counts
        if self._logged_success or self._warned or self._watch.is_watching or not counts.images:
            return
        if counts.labelled and not counts.boxes:
            return
        self._logged_success = True
        checked = f"{plural(counts.images, 'image')}, {plural(counts.boxes, 'box')}"
        line = f"BatchValidator: no problems in {step.where} ({checked})."
        if probed := self._datasets.probed_images:
            line += f" Probed for boxes left behind: {plural(probed, 'image')}."
        elif probed == 0:
            line += " The dataset could not be probed for boxes left behind."
        if self.options.ignore:
            line += f" Ignored: {', '.join(sorted(self.options.ignore))}."
        print(line)

    def explain_error(self, error: BaseException, step: Step) -> None:
        """Add the batch's ids and problems to an error of the step. Nothing may hide the error."""
        self._watch.stop()
        if not isinstance(error, Exception) or isinstance(error, CodedError):
            return
        with contextlib.suppress(Exception):
            text, problems = self._describe_batch(step, has_failed=True)
            # An error on a valid first batch has nothing to do with the data.
            if problems or self._loaders[step.place].steps > 1:
                add_to_message(error, f"BatchValidator: this happened in {step.where}. {text}")

    def check_loss(self, loss: object, steps: Iterable[Step]) -> None:
        """Warn of the first loss that is not finite."""
        self._watch.stop()
        code = LOSS_NOT_FINITE.name
        if code in self._warned or code in self.options.ignore:
            return
        if not isinstance(loss, Tensor) or math.isfinite(value := loss.detach().sum().item()):
            return
        self._warned.add(code)
        for step in steps:
            text, problems = self._describe_batch(step, has_failed=False)
            fix = "" if problems else " Lower the learning rate, warm it up, or clip the gradients."
            problem = LOSS_NOT_FINITE.warning(f"the loss is {value} in {step.where}. {text}{fix}")
            warnings.warn(DataWarning(f"BatchValidator: {problem}", code=code), stacklevel=2)

    def _expected_of(self, step: Step, view: BatchView) -> Expectations:
        expected = replace(self.expected, training=step.stage == "training")
        if view.first_label is None:
            return expected
        classes = expected.classes_from_zero or expected.num_classes
        return replace(expected, first_label=view.first_label, num_classes=classes)

    def _batch_problems(self, step: Step, view: BatchView, expected: Expectations) -> list[Problem]:
        problems = find_problems(view, expected)
        is_custom = getattr(step.loader, "collate_fn", default_collate) is not default_collate
        if (is_custom and expected.inputs is None) or self._loaders[step.place].steps > 1:
            # A padded dict has no padding when its images have equally many boxes.
            problems = [problem for problem in problems if problem.cause != "stacked"]
        if expected.training and expected.inputs and view.samples and not view.has_boxes:
            problems = problems or [
                NOT_CHECKED.warning(
                    "the images were checked, and no boxes were found, although the model is a "
                    'detector. Give batches as (images, targets), with one dict of "boxes" and '
                    '"labels" per image, or pass that form to check_batch in your step.'
                )
            ]
        return self.options.select(problems)

    def _stage_problems(self, step: Step, view: BatchView) -> list[Problem]:
        summary = StageSummary.of(view, self.expected.inputs)
        if step.stage != "training":
            others = {step.split: summary}
            self._evaluation |= others
        elif step.loader_count == 1:  # several may differ on purpose
            self._training, others = summary, self._evaluation
        else:
            return []
        if self._training is None:
            return []
        found = (stage_mismatches(self._training, other, place) for place, other in others.items())
        return [problem for problems in found for problem in problems]

    def _describe_batch(self, step: Step, has_failed: bool) -> tuple[str, list[Problem]]:
        """A batch's ids and problems in words, and those problems."""
        view = inspect_batch(step.batch, self.options.box_format)
        expected = replace(self._expected_of(step, view), has_failed=has_failed)
        found = find_problems(view, expected)
        problems = [
            p
            for p in found
            if p.code not in self.options.ignore and p.cause not in ("stacked", UNLESS_CONVERTED)
        ]
        ids = [sample.ref.id for sample in view.samples]
        if any(image_id is not None for image_id in ids):
            text = f"Its ids are {ids[:_MAX_IDS]}."
        else:
            text = 'Its samples have no "image_id".'
        if not problems:
            return f"{text} No problem was found in it.", []
        count = plural(len(problems), "problem")
        return f"{text} It has {count}:\n{list_problems(problems)}", problems
