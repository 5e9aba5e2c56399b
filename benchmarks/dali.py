"""NVIDIA DALI's pipeline on the CPU: read, decode, resize and pad, with the boxes."""

from collections.abc import Iterator
from pathlib import Path

import torch
from nvidia.dali import Pipeline, fn

from benchmarks.peers import BATCH, SIZE


class DaliLoader:
    """Gives float batches. DALI makes the floats while it pads, which is its fastest way."""

    def __init__(self, annotations: Path, threads: int) -> None:
        """``annotations`` is a COCO file that names its images by absolute paths."""
        self.pipeline = Pipeline(batch_size=BATCH, num_threads=threads, device_id=None)
        with self.pipeline:
            files, boxes, labels = fn.readers.coco(
                annotations_file=str(annotations),
                file_root="/",
                ltrb=True,
                ratio=True,
                name="reader",
            )
            pixels = fn.resize(fn.decoders.image(files), size=(SIZE, SIZE), mode="not_larger")
            shape = pixels.shape()
            boxes *= fn.stack(shape[1], shape[0], shape[1], shape[0])
            floats = fn.crop_mirror_normalize(
                pixels,
                crop=(SIZE, SIZE),
                crop_pos_x=0,
                crop_pos_y=0,
                out_of_bounds_policy="pad",
                fill_values=114 / 255,
                scale=1 / 255,
            )
            self.pipeline.set_outputs(floats, fn.pad(boxes), fn.pad(labels, fill_value=-1))
        self.pipeline.build()

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        for _ in range(0, self.pipeline.epoch_size("reader"), BATCH):
            yield [torch.from_dlpack(part.as_tensor()) for part in self.pipeline.run()]
