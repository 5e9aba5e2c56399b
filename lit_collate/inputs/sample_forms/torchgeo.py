"""TorchGeo's dict: ``bbox_xyxy``, ``label``, and in some datasets a ``mask`` for each box."""

from typing import Any

from lit_collate.inputs.sample_forms import base


def _split(raw: Any) -> base.SampleParts:
    image, target = base.image_and_target(raw)
    target["boxes"] = target["bbox_xyxy"]
    target.setdefault("labels", target.get("label"))
    mask = target.get("mask")
    if getattr(mask, "ndim", 0) == 3 and len(target["mask"]) == len(target["boxes"]):
        target.setdefault("masks", mask)
    return base.SampleParts(image, target, states_format=True)


FORM = base.SampleForm(lambda raw: "bbox_xyxy" in base.target_dict(raw), _split)
