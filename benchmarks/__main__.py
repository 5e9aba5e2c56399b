"""Run the benchmarks and print their tables."""

import argparse
import importlib
import os
import tempfile
import warnings
from pathlib import Path

from lit_collate import DataWarning, generate_shapes

PARTS = (
    "stages",
    "large_images",
    "readers",
    "startup",
    "scaling",
    "grouping",
    "probe",
    "coco_map",
    "augmentation",
    "workers",
    "packed",
    "report",
    "convert",
    "tiles",
    "rect",
    "loaders",
    "masks",
)  # last: Ultralytics patches Pillow


def main() -> None:
    real = os.environ.get("LIT_COLLATE_DATA")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=(*PARTS, "headline"), default=PARTS)
    parser.add_argument(
        "--data",
        type=Path,
        default=real and Path(real, "voc2007"),
        help="a folder of Pascal VOC 2007; default: generated images",
    )
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    warnings.simplefilter("ignore", DataWarning)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LIT_COLLATE_CACHE"] = os.environ["YOLO_CONFIG_DIR"] = scratch
        data = args.data or generate_shapes(Path(scratch, "shapes"))
        for name in args.only:
            (folder := Path(scratch, name)).mkdir()
            importlib.import_module(f"benchmarks.{name}").run(data, folder, args.rounds)


if __name__ == "__main__":
    main()
