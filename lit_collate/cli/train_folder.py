"""The folder of a training run: what it holds, whose run that is, and the results."""

import csv
import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from lit_collate.cli.model_commands import draw_all, save_plots
from lit_collate.io.output import OUTPUT_EXISTS, RUN_FILE, check_output, remove_partial, writing
from lit_collate.problems import NEWER_FORMAT, DatasetError

if TYPE_CHECKING:
    from lit_collate import DetectionDataset, DetectionModule, Evaluation
    from lit_collate.evaluation.overlaps import IouType
    from lit_collate.lightning.training_run import Epoch

_VERSION = 1
_DRAWN_IMAGES = 16


class RunFolder:
    """A folder that belongs to one run. A file in it has the settings and the data's hash."""

    def __init__(self, path: Path) -> None:
        self.path, self._description = path, path / RUN_FILE
        self.best, self.last = path / "best.ckpt", path / "last.ckpt"
        self.table, self.plot = path / "curves.csv", path / "curves.png"
        self.evaluation = path / "evaluation"

    def check(self) -> None:
        """Refuse a folder with the user's own files. Call it before slow work."""
        if not self._read():
            check_output(self.path, folder=True)

    @property
    def is_finished(self) -> bool:
        saved = self._read()
        return bool(saved) and (saved["finished"] or (self.evaluation / "scores.json").exists())

    def require_same_run(self, settings: Mapping[str, object]) -> None:
        """Refuse another run's folder. A run that has saved nothing yet has no claim to it."""
        saved = self._read()
        if not saved or not (self.is_finished or self.best.exists() or self.last.exists()):
            return
        differences = [
            "other images, labels or splits" if name == "data" else f"{name} {old}, not {new}"
            for name, new in settings.items()
            if (old := saved["settings"].get(name)) != new
        ]
        if differences:
            raise OUTPUT_EXISTS.exception(
                f"{self.path} holds another run, which has {'; '.join(differences)}. Pass a new "
                "folder as -o, or that run's data and options to resume it."
            )

    @contextmanager
    def claim(self, settings: Mapping[str, object]) -> Iterator[None]:
        """Keep other processes out while the run goes on. It is finished if the block ends well."""
        if not self._read():
            with writing(self.path, folder=True) as partial:
                (partial / RUN_FILE).write_text(_describe(settings, finished=False))
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self.path / ".lock", timeout=0))
            except Timeout:
                raise OUTPUT_EXISTS.exception(
                    f"Another process is training in {self.path}. Wait for it, or pass a new "
                    "folder as -o."
                ) from None
            self.require_same_run(settings)
            check_output(self.evaluation, folder=True)
            files = (self._description, self.best, self.last, self.table, self.plot)
            for path in (*files, self.evaluation):
                remove_partial(path)
            with _replacing(self._description) as partial:
                partial.write_text(_describe(settings, finished=False))
            yield
            with _replacing(self._description) as partial:
                partial.write_text(_describe(settings, finished=True))

    def _read(self) -> dict[str, Any]:
        """Read the description of the run. It is empty if the folder holds none."""
        try:
            saved = json.loads(self._description.read_bytes())
        except (OSError, ValueError):
            return {}
        if not isinstance(saved, dict) or "version" not in saved:
            return {}
        if saved["version"] > _VERSION:
            message = f"{self.path} was written by a newer lit-collate. Upgrade to resume it."
            raise NEWER_FORMAT.exception(message, kind=DatasetError)
        return saved

    def write_table(self, epochs: Sequence["Epoch"]) -> None:
        names = list(dict.fromkeys(name for epoch in epochs for name in epoch))
        with _replacing(self.table) as partial, partial.open("w", newline="") as file:
            table = csv.DictWriter(file, names)
            table.writeheader()
            table.writerows({name: round(one, 5) for name, one in row.items()} for row in epochs)

    def write_plot(self, epochs: Sequence["Epoch"]) -> None:
        from lit_collate.viz.plots import plot_training

        with _replacing(self.plot) as partial:
            plot_training(epochs).save(partial)

    def write_evaluation(
        self, module: "DetectionModule", dataset: "DetectionDataset", iou_type: "IouType"
    ) -> "Evaluation":
        """Score a model, and draw its predictions on images from all over the dataset."""
        from lit_collate import evaluate
        from lit_collate.io.parallel import spread_positions

        evaluation = evaluate(module.predict(dataset), dataset, dataset.classes, iou_type=iou_type)
        drawn = spread_positions(len(dataset), _DRAWN_IMAGES)
        paths = [os.path.abspath(dataset.path(i)) for i in drawn]
        root = Path(os.path.commonpath([os.path.dirname(path) for path in paths]))
        found = module.predict(paths, evaluation.best_threshold)
        with writing(self.evaluation, folder=True) as partial:
            (partial / "scores.txt").write_text(f"{evaluation}\n", "utf-8")
            (partial / "scores.json").write_text(evaluation.to_json())
            save_plots(evaluation, partial)
            draw_all(found, root, partial / "predictions")
        return evaluation


def _replacing(path: Path) -> AbstractContextManager[Path]:
    return writing(path, is_own=lambda _: True)


def _describe(settings: Mapping[str, object], finished: bool) -> str:
    return json.dumps({"version": _VERSION, "finished": finished, "settings": settings}, indent=2)


def hash_of(*splits: "DetectionDataset") -> str:
    """Identify the images and the annotations of some splits, wherever their folder is now."""
    from lit_collate.io.dataset import index_subset
    from lit_collate.io.seen_images import file_key

    digest = hashlib.blake2b(digest_size=16)
    for dataset in splits:
        images = index_subset(dataset)
        assert images is not None
        index, keys = images.index, [file_key(dataset.path(i)) for i in range(len(dataset))]
        digest.update(ascii((keys, index.classes, index.exif, index.flip_pairs)).encode())
        for row in images.rows:
            own = index.boxes_of(row)
            for values in (index.boxes, index.labels, *index.fields.values()):
                digest.update(values[own].tobytes())
        for values in vars(index.masks).values() if index.masks else ():
            digest.update(values.tobytes())
    return digest.hexdigest()
