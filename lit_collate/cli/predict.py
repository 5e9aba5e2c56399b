"""``lit-collate predict``."""

import argparse
import json
from pathlib import Path
from typing import Any

from lit_collate.cli import arguments
from lit_collate.cli.checkpoints import load_module, read_checkpoint
from lit_collate.cli.output import print_to_stderr, print_to_stdout
from lit_collate.problems.messages import plural, printable

_JSON_VERSION = 1


def add_to(commands: Any) -> None:
    summary = "find the objects in a photograph or a folder"
    example = "last.ckpt photos --pictures results"
    command = arguments.add_command(commands, "predict", summary, example)
    arguments.add_model(command)
    command.add_argument("path", type=arguments.existing, help="an image, or a folder of them")
    command.add_argument(
        "--min-score",
        type=arguments.share,
        default=0.5,
        help="the lowest score to keep (default: 0.5)",
    )
    command.add_argument("--json", action="store_true", help="print the detections as JSON")
    command.add_argument(
        "--pictures", type=arguments.new_folder, help="draw the detections into this new folder"
    )
    command.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from lit_collate import draw

    module = load_module(read_checkpoint(args.checkpoint), args)
    found = module.predict(args.path, args.min_score, args.size, batch_size=args.batch_size)
    images = found if args.path.is_dir() else [found]
    if args.json:
        document = {"version": _JSON_VERSION, "classes": module.classes}
        print_to_stdout(json.dumps({**document, "images": list(map(_plain, images))}))
    else:
        print_to_stdout("\n".join(line for image in images for line in _lines(_plain(image))))
    if args.pictures:
        root = args.path if args.path.is_dir() else args.path.parent
        for image in images:  # the suffix stays, so that a.jpg and a.png remain two files
            out = args.pictures / f"{Path(image['path']).relative_to(root)}.jpg"
            out.parent.mkdir(parents=True, exist_ok=True)
            draw(image["path"], image).save(out, quality=90)
        print_to_stderr(f"Wrote {plural(len(images), 'picture')} to {args.pictures}")
    return 0


def _plain(found: dict[str, Any]) -> dict[str, Any]:
    return {
        "path": found["path"],
        "boxes": found["boxes"].double().round(decimals=2).tolist(),
        "labels": found["labels"].tolist(),
        "names": found["names"],
        "scores": found["scores"].double().round(decimals=5).tolist(),
    }


def _lines(found: dict[str, Any]) -> list[str]:
    lines = [f"{found['path']}: {plural(len(found['boxes']), 'object')}"]
    for name, score, box in zip(found["names"], found["scores"], found["boxes"]):
        lines.append(f"  {name} {score:.2f} at {', '.join(f'{side:.0f}' for side in box)}")
    return [printable(line) for line in lines]
