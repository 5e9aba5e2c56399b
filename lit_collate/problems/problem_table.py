"""Everything that can be wrong with a sample, a batch or a dataset's files, and how it is worded.

The collate, the validators, the readers and the audit all take their codes, severities, messages
and fixes from here. A code has one row per cause. The cause ``"files"`` is for what a reader counts
over a whole dataset. A message that ends in a line break has its fix on a line of its own.
"""

from typing import Literal, NamedTuple

Severity = Literal["error", "warning"]


class Row(NamedTuple):
    severity: Severity
    message: str
    fix: str


def _error(message: str, fix: str) -> Row:
    return Row("error", message, fix)


def _warning(message: str, fix: str) -> Row:
    return Row("warning", message, fix)


def _in_files(severity: Severity, what: str, fix: str) -> Row:
    return Row(severity, what + ": {count:,}.", fix)


def _boxes(found: str) -> str:
    return "{sample} has {count} of {total} boxes " + found + ", e.g. box {row}: {box}.\n"


_INVERTED = _boxes("with {inequality}")
_OUTSIDE = _boxes("outside its image ({width} wide, {height} high)")
_NORMALISED = (
    "{sample} has boxes that look normalised, e.g. {box} in an image {width} wide and "
    "{height} high.\n"
)
_FAR_OUTSIDE = (
    "{sample} has a box that reaches far outside its image ({width} wide, {height} high) when "
    "read as {read_as}: its corners are {box}. It is clipped."
)
_OTHER_FORMAT = "They fit the image when read as {readings}. Pass {options}."
_SOME_UNIT_FORMAT = 'They look normalised to 0..1. Pass box_format="xyxyn", "xywhn" or "cxcywhn".'
_RESIZED_ALONE = (
    "the image was resized or cropped without its boxes: use SquareResize, or wrap them as "
    "tv_tensors.BoundingBoxes so that v2 transforms move them."
)
_KNOWN_FORMS = (
    'Give batches as (images, targets), with one dict of "boxes" and "labels" per image, or pass '
    "that form to check_batch in your step."
)
_NO_TENSOR = _error(
    '{sample} has a {kind} as its "{name}", and the model takes tensors.',
    "Convert it with torch.as_tensor.",
)
_NOT_THE_MODELS = _error(
    "{sample} has boxes as {format}, and the model reads all boxes as corners in pixels.",
    "Convert them in the dataset, or with the box_format of a DetectionCollate.",
)
_NAME_THE_LABELS = (
    "A Dataset of your own must then give its labels as names, or list their names in its "
    "attribute classes, background first."
)
_FLOAT_RANGE = "{sample} has float pixels from {low:.3g} to {high:.3g}: "

PROBLEMS: dict[str, dict[str, Row]] = {
    # Samples and batches as a whole.
    "not-stackable": {
        "stacked": _error(
            "the targets are one dict whose boxes have the shape {shape}: the default collate "
            "stacked them, which works only while all images have the same number of boxes, and "
            "detectors need one dict per image.\n",
            "Pass collate_fn=detection_collate, and call model(*batch.to_torchvision()).",
        ),
        "objects": _error("The default collate cannot stack PIL images or objects.\n", "{fix}."),
        "unknown": _error("Some images differ in size, or in their number of boxes.\n", "{fix}."),
        "shapes": _error("{shapes}\nThe default collate needs equal shapes.\n", "{fix}."),
        "channels": _error(
            "{shapes}\nThe images differ in their channels: some are grey or RGBA. "
            "Convert them to RGB.\n",
            "{fix}.",
        ),
        "sizes": _error("{shapes}\nThe images differ in size.\n", "{fix}."),
        "shorter side": _error(
            "{shapes}\nThe images differ in size. Resize(n) scales only the shorter side; "
            "SquareResize(n) gives one size.\n",
            "{fix}.",
        ),
        "no boxes": _error(
            "{shapes}\nOne sample has no boxes: it is a background image, or a crop removed its "
            "last box.\n",
            "{fix}.",
        ),
        "box counts": _error("{shapes}\nThe images have different numbers of boxes.\n", "{fix}."),
        "image kinds": _error(
            "{sample} is in a batch whose images have {kinds}.",
            "Convert every image in the same way.",
        ),
        "field": _error(
            '{sample} differs from the others in "{name}": it has {found}.',
            "Give that field, in one row shape, in every sample that has boxes.",
        ),
        "mosaic": _error(
            "{sample} has {count} boxes after Augment, more than max_boxes={max_boxes}.",
            "A mosaic holds four images' boxes, and a mixup two canvases'. Raise max_boxes.",
        ),
        "max_boxes": _error(
            "{sample} has {count} boxes, more than max_boxes={max_boxes}.",
            "Raise max_boxes, or leave it out.",
        ),
    },
    "unreadable-sample": {
        "raises": _error("{sample} raises {error!r}.", ""),
        "loader raises": _error("{kind}: {text}", ""),
        "parts": _error(
            "{sample} has {count} parts.",
            "Return (image, target_dict) or (image, boxes, labels); ids and anything else can go "
            "in the dict.",
        ),
        "no image key": _error(
            "{sample} has the keys {keys}.",
            'Put its image under "image", or say where it is with keys={{"image": ...}}.',
        ),
        "no such key": _error(
            "{sample} has nothing at {path!r}, where keys= puts its {name}.",
            "It has the keys {keys}. Correct the path.",
        ),
        "form": _error(
            "{sample} is in a known form, but cannot be read as that: {error!r}.",
            "Fix the annotation, or say where its parts are with keys=.",
        ),
        "two places": _error(
            '{sample} has "bboxes" beside its annotations, and a transform may have moved one.',
            'Remove the other, or choose with keys={{"boxes": ..., "labels": ...}}.',
        ),
        "none": _error("{sample} is None.", "To leave such samples out, pass skip_none=True."),
        "names": _error(
            "{sample} has labels that are not numbers, e.g. {example!r}.",
            "Pass classes=[...] with every name, in the order of the labels from 1.",
        ),
        "val_transforms": _error(
            "val_transforms flips, turns or warps {sample}, so detections could not be mapped "
            "back to the original image.",
            "Only resize, crop and pad there, and pass the boxes through with the image.",
        ),
        "item transforms": _error(
            "{sample} has an image of {found}, and fastai's item transforms take only grey or RGB "
            "pictures, as integers or in 0..1.",
            "Rescale it in the dataset, or use batch_tfms in place of item_tfms.",
        ),
        "not an image": _error(
            "{sample} has a {kind} where its image should be.",
            "Return a PIL image, a (C, H, W) tensor or an (H, W, C) array. For a file's path or "
            "bytes, name the parts of the sample with keys=.",
        ),
        "packed": _error(
            "{sample} is still packed: its StreamingDataset is inside another dataset or loader.",
            "Return the StreamingDataset itself from build_dataset. litdata.train_test_split "
            "divides one, and lit-collate pack joins several folders.",
        ),
        "misnamed boxes": _error(
            '{sample} has the key "{key}" but no "boxes".',
            'Rename it to "boxes", or pass keys={{"boxes": "{key}", "labels": ...}}.',
        ),
        "ragged": _error("{sample} has {name} in rows of unequal length.", "Give one row per box."),
        "not numbers": _error(
            "{sample} has {name} that are not numbers, e.g. {example!r}.",
            "Convert them to numbers in the dataset.",
        ),
        "rotated boxes": _error("{sample} has rotated boxes ({format}).", "Give upright ones."),
        "labels": _error("{sample} has labels of shape {shape}.", "Give one class number per box."),
        "masks": _error(
            "{sample} has masks of shape {shape} and an image of {size}.",
            "Give (N, H, W) at the size of the image.",
        ),
        "keypoints": _error(
            "{sample} has keypoints of shape {shape}.", "Give (N, K, 3) or (N, K, 2)."
        ),
        "transform result": _error(
            "The transform returned a {kind}.",
            "It must take and return (image, target), as torchvision's v2 transforms do.",
        ),
        "policy": _error(
            "{name} picks its steps at random, among them shears and turns, and torchvision "
            "applies those to images alone. The boxes would be left behind.",
            "Use augment=Augment.strong(), or v2.RandomPhotometricDistort with v2.RandomAffine.",
        ),
        "repeats objects": _error(
            "The transform repeats or splits objects of {sample}, so their masks or keypoints "
            "cannot be matched to their boxes.",
            "Pad with a constant in place of a reflection, and leave out grid shuffles.",
        ),
        "more blocks": _error(
            "The items have blocks after the labels, which augment= cannot move with the image.",
            "Use fastai's own transforms for this DataBlock.",
        ),
        "block order": _error(
            "An item is made of {kinds}.",
            "Order the blocks as (ImageBlock, SafeBBoxBlock, BBoxLblBlock).",
        ),
    },
    "count-mismatch": {
        "labels": _error(
            "{sample} has {boxes} and {labels}.",
            'Give one label per box, under "boxes" and "labels", and filter both with the same '
            "mask.",
        ),
        "no labels": _error(
            "{sample} has {boxes} and 0 labels.",
            'Give one label per box, under "boxes" and "labels", or say where they are with '
            'keys={{"boxes": ..., "labels": ...}}.',
        ),
        "label shape": _error(
            "{sample} has {boxes} and labels of shape {shape}.", "Filter both with the same mask."
        ),
        "field": _error(
            '{sample} has {boxes} and {rows} of "{name}".',
            "Filter every per-box field with the same mask as the boxes.",
        ),
        "transform": _error(
            'The transform changed the boxes of {sample} but not its "{name}".',
            "Filter that field too, or select as labels[keep].",
        ),
        "targets": _error(
            "the batch has {images} images and {targets} targets.", "Give one target per image."
        ),
        "image number": _error(
            "a box belongs to image {number:g}, and the batch has {images} images.",
            "In the collate, give each box the position of its image in the batch.",
        ),
        "columns": _error(
            "the batch's columns have the lengths {lengths}.", "Filter all with the same mask."
        ),
        "metric": _error(
            'An image has {boxes} and {values} of "{name}".',
            "Give the metric one value per box.",
        ),
        "n_inp": _error(
            "the model would get {inputs} inputs, and the boxes are one of them.",
            "Pass n_inp=1 to the DataBlock.",
        ),
    },
    "padding": {
        "as real": _error(
            "{sample} has {rows} among its boxes, which the model would take for real.",
            "Remove them with the mask, or call batch.to_torchvision(); no boxes is shape (0, 4).",
        ),
        "marked real": _error(
            "{sample} has rows of zeros that are marked as real boxes.",
            "Give padding the label 0 (fastai) or -1, and mask False.",
        ),
        "moved": _error(
            "{sample} has padding rows that an augmentation moved off zero.",
            "Pad after augmenting; in fastai, use SafeBBoxBlock.",
        ),
        "changed": _error(
            "rows that the mask calls padding are not zeros with the label -1.",
            "A step changed the whole tensor: change only the rows of batch.mask.",
        ),
        "real class": _error(
            "padding has the label 0, which is the real class {name!r}.",
            "Use BBoxLblBlock(add_na=True), its default.",
        ),
    },
    "no-boxes": {
        "any": _warning(
            "no box in any of the {images} checked.",
            "Unless they are all background, check that the annotations are found and returned "
            'under "boxes".',
        ),
        "unlabelled": _error(
            "{sample} is a training image, and is unlabelled.",
            "Give it a target, with no boxes if it has no objects.",
        ),
    },
    "boxes-not-read": {
        "looks like boxes": _warning(
            "{sample} has what looks like boxes under {path!r}. They are not read as boxes, and "
            "stay unmoved in batch.meta.",
            'Say where the boxes and the labels are with keys={{"boxes": ..., "labels": ...}}.',
        ),
        "training": _error(
            "No boxes were found in the training samples, so the detector would learn nothing. "
            "{sample} has the keys {keys}.",
            'Say where the boxes and the labels are with keys={{"boxes": ..., "labels": ...}}. '
            'Give an image with no objects "boxes": [].',
        ),
    },
    "classes-differ": {
        "unknown": _error(
            "{sample} has the class {name!r}, which is not among {known}.",
            "Add it to classes=. If those are a model's, rename the one that means the same.",
        ),
        "nameless": _error(
            "{sample} has the label {label}, and its dataset's classes end at label {top}.",
            "Give the dataset a name for each of its labels, background first.",
        ),
        "outside classes=": _error(
            "{sample} has the label {label}, and classes= names the labels from 1 to {top}.",
            "Number them in that order, or give them as names. In fastai 0 is padding, and "
            "elsewhere the background.",
        ),
        "unused": _error(
            "{sample} has the label {label}, which classes= names {name!r}: no class has it.",
            "classes= seems to be a model's, and not the data's own. " + _NAME_THE_LABELS,
        ),
        "outside the names": _warning(
            "{sample} has the label {label}, and the classes in use name the labels from 1 to "
            "{top}.",
            "List the background first, and number the labels of every split from 1.",
        ),
        "behind a wrapper": _warning(
            "The label {label} is {one!r} in one dataset of {place} and {other!r} in another. Your "
            "own code gives their samples, so they may not be matched by name.",
            "Wrap each dataset alone, give each wrapper its classes, background first, and join "
            "the wrappers with ConcatDataset.",
        ),
        "two meanings": _error(
            "the label {label} is {one!r} in {one_place} and {other!r} in {other_place}.",
            "Number the classes from one list. A DetectionDataModule matches them by name.",
        ),
        "model lacks": _error(
            "{sample} of the dataset has the label {label}, and the model has {classes} classes, "
            "from 0.",
            "num_classes counts the background: use {needed}.",
        ),
        "model's meaning": _error(
            "The class {name!r} is the label {label} in the data and {other} in the model.",
            "Use predict and evaluate, which go by name, or give the data classes=model.classes. "
            + _NAME_THE_LABELS,
        ),
        "model's names": _warning(
            "The label {label} is {one!r} in the data and {other!r} in the model.",
            "If they are not the same class, the scores mean nothing.",
        ),
        "predicted": _warning(
            "The class {name!r} is the label {label} in the data and {other} in the predictions.",
            'Go by their "names", or give the data classes=model.classes for its category_ids.',
        ),
        "retrained": _warning(
            "The class {name!r} is the label {label} in the data and {other} in the model, which "
            "now learns the data's numbers.",
            "To keep what it knows, give the data classes=model.classes. " + _NAME_THE_LABELS,
        ),
        "by name": _warning(
            "The predictions number their classes otherwise, so they are matched by their names. "
            "Left out, as no class has their name: {names}.",
            'Rename them in "names" if they are among the classes.',
        ),
        "shown": _warning(
            "classes starts with {name!r}, which is drawn for the label 0.",
            'If the labels start at 1, put "__background__" first.',
        ),
        "counts": _warning(
            "the dataset's class names ask for num_classes={needed}, and the model has {classes}.",
            "Build the model with {needed}, which counts any background.",
        ),
        "in a batch": _warning(
            "The label {label} is {one!r} in some samples and {other!r} in others.",
            "Join the folders with read_dataset([paths]), or pass classes=[...] to the collate, "
            "so that they are matched by name.",
        ),
        "cannot match": _error(
            "Class {position} is {one!r} in {one_place} and {other!r} in {other_place}. They "
            "cannot be matched by name, because the classes of {unclear} do not start with the "
            "background, so it is unclear which label each has.",
            'Give each dataset classes that start with "__background__", with labels from 1.',
        ),
        "first label": _error(
            "The dataset's classes are {classes}, and its labels fit them when counted from 0 and "
            "when counted from 1.",
            "Number the labels from 1, and pass the names as classes=.",
        ),
        "no names": _warning(
            "{unnamed} does not name its classes, so its labels are taken to mean {classes}.",
            "If they do not, give it its class names.",
        ),
        "not in training": _warning(
            "{place} has classes that training lacks: {names}. They get the labels after those of "
            "training.",
            "If they are other spellings of its classes, spell them alike.",
        ),
        "no training": _warning(
            "The training data cannot be built ({error!r}), so the labels of {place} follow its "
            "own classes.",
            "Pass classes= with those that the model was trained on.",
        ),
    },
    "boxes-lost": {
        "removed": _warning(
            "{lost} of {total} boxes were removed on the way to the batch; batch.changes says why.",
            'Crop less, or use mode="letterbox".',
        ),
        "clipped": _warning(
            "{clipped} of {total} boxes poked out of their image and were clipped.",
            "Most likely the image was resized without its boxes: use SquareResize.",
        ),
        "transform": _warning(
            "{name} loses {lost} of {total} boxes in {images}: {how}, and BBoxBlock then drops "
            "them in silence.",
            "{fix}",
        ),
    },
    "boxes-left-behind": {
        "any": _warning(
            "{sample} of the dataset was loaded more than once, and its picture moved while its "
            "boxes did not. A random flip, crop or rotation is applied to the image alone.\n",
            "Pass the boxes through with it: image, target = transforms(image, target), with the "
            "boxes as tv_tensors.BoundingBoxes.",
        ),
    },
    "transform-undone": {
        "unmoved": _warning(
            "{name!r}, of shape {shape}, stays in batch.meta as it is, and does not follow the "
            "augmentation.",
            'Name a per-box field in per_box=, and give masks under "masks", one per box.',
        ),
        "keypoints": _warning(
            "Samples with keypoints are not flipped, since left and right would have to swap.",
            "Pass flip=0, and flip them in a transform of your own.",
        ),
        "not saved": _warning(
            "The checkpoint's augment= was a transform, which it could not hold.",
            "Pass it to load_from_checkpoint again; until then, training has the default.",
        ),
        "no last epoch": _warning(
            "plain_epochs has no effect, since the number of epochs is unknown.",
            "Give the Trainer max_epochs, and the data module rather than its loader. In fastai, "
            "use detection_learner.",
        ),
        "resize": _warning(
            "{name} changes the image's size, and the resize that follows changes it back.",
            "Use augment=Augment(scale=(0.5, 1.5)), or crop to a fixed size after it.",
        ),
        "cache": _warning(
            "{name} counts in pixels, and with cache=True it gets the resized image, so it covers "
            "another share of the picture than without the cache.",
            "Use Augment(scale=, translate=), resize first, or leave the cache off.",
        ),
    },
    "not-checked": {
        "form": _warning(
            "no images were found in the batch, so nothing was checked. It is a {kind} that holds "
            "{parts}.",
            _KNOWN_FORMS,
        ),
        "plain data": _warning(
            "the batch holds no images, so nothing was checked. It is a {kind} that holds {parts}.",
            "The validator is for batches of images.",
        ),
        "part": _warning(
            "the images were checked, and no boxes were: {where} could not be read as boxes.",
            _KNOWN_FORMS,
        ),
        "labels": _warning(
            "the boxes were checked, and no labels were: they may be under {key!r}.",
            'Give them under "labels".',
        ),
        "more targets": _warning(
            "only the first targets were checked: part {position} of the batch has boxes too.",
            "Pass that part with its images to check_batch in your step.",
        ),
        "no batches": _warning("the loader gives no batch, so nothing was checked.", ""),
        "format": _warning(
            "the images were checked, and no boxes were: {where} may be boxes, in any format.",
            'If so, pass box_format="xyxy", "xywh" or "cxcywh", with a trailing n for 0..1.',
        ),
        "no boxes": _warning(
            "the images were checked, and no boxes were found, although the model is a detector.",
            _KNOWN_FORMS,
        ),
    },
    # The model and the stages.
    "image-dtype": {
        "photograph": _error(
            "{sample} has pixels of {dtype}, whose white is unknown.", "Cast them to uint8."
        ),
        "integers": _error(
            "{sample} has an image of {dtype}, and the model takes floats in 0..1.",
            "Use v2.ToDtype(torch.float32, scale=True).",
        ),
        "half": _error(
            "{sample} has an image of {dtype}, and the model's weights are {expected}.",
            "Without mixed precision they must be the same.",
        ),
        "double": _error(
            "{sample} has an image of torch.float64, and the model's weights are {expected}.",
            "NumPy's pixels / 255 gives that: call .float() on the image.",
        ),
        "no tensor": _error(
            "{sample} has a {kind} as its image, and the model takes tensors.",
            "Use v2.ToImage() and v2.ToDtype(torch.float32, scale=True).",
        ),
    },
    "image-channels": {
        "any": _error(
            "{sample} has an image of {channels} channels, and the model takes {expected}.",
            'Open images with .convert("RGB"), or build the model for these channels.',
        ),
    },
    "field-missing": {
        "any": _error(
            '{sample} has no "{name}", which the model needs in training. It has {keys}.',
            "Add that field, or use a model that does not need it.",
        ),
        "no tensor": _NO_TENSOR,
    },
    "model-size": {
        "enlarges": _warning(
            "the model enlarges images of {size} to {resized}, which is slow and adds no detail.",
            "Build it with min_size={shorter}, max_size={longer}, or load larger images.",
        ),
        "no multiple": _error(
            "{model} needs sides that are multiples of {of}, and the batch has {size}.",
            "Pass such a size= to the data.",
        ),
        "fixed": _error(
            "{model} has its anchors fixed for images of {fixed}, and the batch has {size}.",
            "Use that size, or load the model with anchor_image_size=None.",
        ),
        "built for another": _warning(
            "the model was built for images of {built_for} and gets {size}, so objects are not "
            "of the sizes that it learns or has learnt.",
            "Give the data and build_detector the same size.",
        ),
    },
    "stage-mismatch": {
        "Normalize": _warning(
            "The augmentation has a Normalize, and it runs in training only.",
            "Take it out. If the model needs it, pass mean= and std=, which serve every split.",
        ),
        "pixels": _warning(
            "pixels are {trained} in training and {found} in {stage}.",
            "Scale and normalise every split in the same way.",
        ),
        "size": _warning(
            "the model sees images at {trained} in training and at {found} in {stage}.",
            "A detector finds objects of the sizes that it has learnt: use one size.",
        ),
        "augmented": _warning(
            "A loader that is scored or predicted on augments its images. Detections are not moved "
            "back, so they do not fit the original images.",
            "Leave out augment=, or give the data module this dataset as its validation split.",
        ),
        "options": _warning(
            "The model was trained with {trained}, and this data has {found}.",
            "Unless that is on purpose, give the data the options of training.",
        ),
    },
    "loss-not-finite": {
        "bad batch": _warning("the loss is {loss} in {where}. {batch}", ""),
        "sound batch": _warning(
            "the loss is {loss} in {where}. {batch}",
            "Lower the learning rate, warm it up, or clip the gradients.",
        ),
    },
    "detections-capped": {
        "model": _warning(
            "An image has {boxes} objects, and the model gives at most {cap} detections, which "
            "lowers mAP.",
            "Pass a higher max_detections. A DETR needs as many queries, too.",
        ),
        "metric": _warning(
            "An image has {boxes} objects of one class, and COCO's mAP counts {cap} detections of "
            "each, which lowers it.",
            "Pass a higher max_detections.",
        ),
    },
    # Images.
    "image-layout": {
        "axes": _error("{sample} has an image of shape {shape}.", "Give each as (C, H, W)."),
        "channels last": _error(
            "{sample} has an image of shape {shape}, with its channels last.",
            "Use image.permute(2, 0, 1), or v2.ToImage().",
        ),
        "array with channels first": _error(
            "{sample} has an image array of shape {shape}, but arrays are read as (H, W, C).",
            "Return torch.from_numpy(image) instead.",
        ),
    },
    "image-size": {
        "other": _error(
            "{sample} has an image of {size}, not {expected}.",
            "Resize(n) scales only the shorter side: use SquareResize({expected}).",
        ),
        "masks": _error(
            "{sample} has masks of shape {shape} and an image of {size}.",
            "Wrap them as tv_tensors.Mask, so that v2 transforms move them with the image.",
        ),
        "pair for an int": _error(
            "The dataset fails in {function}(), where {name} is {value!r}: most likely a size "
            "was given as a pair where an int was expected.\n",
            "Pass an int there, or use SquareResize, which takes an int or a pair.",
        ),
    },
    "image-range": {
        "0..255": _error(
            _FLOAT_RANGE + "they look like 0..255.",
            "Divide by 255, or use v2.ToDtype(torch.float32, scale=True).",
        ),
        "normalised": _error(
            _FLOAT_RANGE + "they look normalised, and the model normalises them again.",
            "Remove Normalize; this model takes 0..1.",
        ),
        "adapter": _warning(
            "The batch has pixels outside 0..1, and they are prepared for {model} once more.",
            "Divide by 255, and remove Normalize from the dataset and its transforms.",
        ),
        "mean and std": _warning(
            "The batch is normalised with mean= and std=, and the model normalises it again.",
            "Train without them; this model takes 0..1.",
        ),
        "channels": _error(
            "mean= and std= have {values} values, and the images have {channels} channels.",
            "Give one value per channel.",
        ),
        "not 0..1": _warning(
            _FLOAT_RANGE + "mean= and std= are for pixels in 0..1.",
            "Divide by 255 first, and remove any other Normalize.",
        ),
        "Normalize": _error(
            "the batch is normalised, and the model normalises it again.",
            "Remove Normalize from batch_tfms; this model takes 0..1.",
        ),
    },
    "image-flat": {
        "blank": _warning(
            "each of the {images} checked is of one colour.",
            "Look for a failed read, or floats in 0..1 that were cast to integers.",
        ),
        "files": _in_files(
            "warning",
            "Images of over 8 bits that are almost one colour at 8",
            "Stretch them to their whole range, all alike.",
        ),
        "faint": _warning(
            "pixels differ by at most {span:.2g} in the {images} checked.",
            "Most likely they were divided by 255 twice: ToTensor and ToDtype(scale=True) do it.",
        ),
    },
    "image-rotated": {
        "any": _warning(
            "{sample} has an image with the EXIF orientation {orientation}, which is not applied. "
            "Most labelling tools apply it, and then its boxes are off their objects.",
            'Pass exif="apply", or exif="ignore" if the boxes are for the pixels as stored.',
        ),
    },
    "image-not-finite": {
        "any": _error(
            "{sample} has NaN or infinite pixels.",
            "Look for a division by zero, such as a std of 0.",
        ),
    },
    # Boxes.
    "box-shape": {
        "any": _error(
            "{sample} has boxes of shape {shape}.",
            "Give (N, 4), with one row per box, and (0, 4) for none.",
        ),
    },
    "box-dtype": {
        "no tensor": _NO_TENSOR,
        "coarse": _error(
            "{sample} has {dtype} boxes, too coarse for pixel coordinates.",
            "Half precision casts every float in a tuple or dict: keep boxes in float32, with a "
            "DetectionBatch or with mixed precision.",
        ),
    },
    "box-not-finite": {
        "any": _error(
            _boxes("with NaN or infinite coordinates"),
            "Look for a blank cell in the annotations, or a division by zero in a transform.",
        ),
        "files": _in_files("error", "Boxes dropped as not finite", "Redraw or remove them."),
    },
    "box-inverted": {
        "detections": _warning(
            "The model's detect gives boxes with x2 < x1 or y2 < y1, which can match no object.",
            "Give x1, y1, x2, y2. If it does, an untrained model may still give such boxes.",
        ),
        "not the model's": _NOT_THE_MODELS,
        "other format": _error(_INVERTED, _OTHER_FORMAT),
        "some unit format": _error(_INVERTED, _SOME_UNIT_FORMAT),
        "column order": _error(
            _INVERTED, "They fit when read as x1, x2, y1, y2. Reorder them: boxes[:, [0, 2, 1, 3]]."
        ),
        "corner order": _error(
            _INVERTED,
            "The corners are in the wrong order, as after a flip that only mirrored the numbers. "
            "Give x1, y1, x2, y2 with the smaller values first.",
        ),
        "files": _in_files("error", "Boxes dropped for x2 < x1 or y2 < y1", "Swap their corners."),
    },
    "box-outside": {
        "other format": _error(_OUTSIDE, _OTHER_FORMAT),
        "some unit format": _error(_OUTSIDE, _SOME_UNIT_FORMAT),
        "axes swapped": _error(
            _OUTSIDE,
            "They fit with the axes swapped (y1, x1, y2, x2): reorder them with "
            "boxes[:, [1, 0, 3, 2]], or check the EXIF rotation. Otherwise " + _RESIZED_ALONE,
        ),
        "resized alone": _error(_OUTSIDE, "Most likely " + _RESIZED_ALONE),
        "pixel transform": _error(
            "The transform {name} is written for boxes in pixels, and SafeBBoxBlock gives it "
            "-1..1, so the boxes would leave their objects.",
            "Set pixel_boxes = True on the transform or in its class, and it gets pixels.",
        ),
        "canvas": _error(
            "{sample} has boxes for a canvas of {canvas} and an image of {size}.",
            "The image was resized without its boxes: pass both through the transform.",
        ),
        "files": _in_files(
            "error", "Boxes dropped as outside their image", "Redraw or remove them."
        ),
    },
    "box-empty": {
        "any": _error(
            _boxes("of zero width or height"),
            "A stray click or a crop leaves such boxes. Remove them; detection_collate does.",
        ),
        "files": _in_files(
            "warning", "Boxes dropped for zero width or height", "Redraw or remove them."
        ),
    },
    "box-clipped": {
        "far": _warning(
            _FAR_OUTSIDE,
            "Most likely the box_format is wrong, or the image was resized without its boxes.",
        ),
        "far, other format": _warning(
            _FAR_OUTSIDE, "Most likely the format is wrong. " + _OTHER_FORMAT
        ),
        "files": _in_files(
            "warning", "Boxes clipped to their image", "Check them if there are many."
        ),
    },
    "box-normalised": {
        "detections": _warning(
            "The model's detect gives boxes that look normalised to 0..1.",
            "Give them in the pixels of batch.images.",
        ),
        "not the model's": _NOT_THE_MODELS,
        "other format": _error(_NORMALISED, _OTHER_FORMAT),
        "some unit format": _error(_NORMALISED, _SOME_UNIT_FORMAT),
    },
    # Labels.
    "label-dtype": {
        "no tensor": _NO_TENSOR,
        "dtype": _error(
            "{sample} has labels of the type {dtype}.",
            "Use torch.as_tensor(labels, dtype=torch.int64): left to itself, an empty list "
            "becomes float32.",
        ),
        "fractions": _error("{sample} has the labels {labels}.", "Give whole class numbers."),
    },
    "label-range": {
        "negative": _error(
            "{sample} has a real box with the label {label}.", "Labels start at {first}."
        ),
        "too high": _error(
            "{sample} has the label {label}, and the model has {classes} classes, from 0.",
            "num_classes counts the background: use at least {needed}, or renumber ids that have "
            "gaps.",
        ),
        "Hugging Face": _error(
            "{sample} has the label {label}, and the model has num_labels={classes}.",
            "Give the model one label for each class of the data, without the background.",
        ),
        "prediction": _error(
            "The prediction for {sample} has the label {label}, and the classes end at {top}.",
            "Pass the model's own classes, or map its labels to those of the targets.",
        ),
        "detections": _warning(
            "The model's detect gives labels of {classes} or more, and num_classes={classes}.",
            "Number its detections as the batch's labels are. num_classes counts the background.",
        ),
        "below first_label": _error(
            "{sample} has the label {label}, below first_label={first}.",
            "If your classes start at 0, pass first_label=0.",
        ),
        "metric": _error(
            "A target has the label {label}, and num_classes={classes}.",
            "num_classes counts the background too.",
        ),
    },
    "label-background": {
        "fastai": _error(
            "{sample} has a box with the label {label}. In fastai the labels run from 1 to {top} "
            "here, and 0 is padding.",
            "Number the classes from 1, or give the labels as names.",
        ),
        "any": _warning(
            "{sample} has a real box with the label {label}, which torchvision's detectors treat "
            "as background.",
            "Add 1 to the labels. If your model has no background class, pass first_label=0.",
        ),
        "model's": _warning(
            "{sample} has a real box with the label 0, which this model learns as background.",
            "Add 1 to the labels, and count the background in num_classes.",
        ),
        "before a step": _warning(
            "{sample} has a real box with the label 0, which this model learns as background.",
            'Add 1 to the labels. If your own step does, pass ignore=["label-background"].',
        ),
        "first_label": _warning(
            "first_label is 0, and this model learns the label 0 as background, so it never finds "
            "that class.",
            "Add 1 to the labels, and leave first_label out.",
        ),
        "detections": _warning(
            "The model's detect gives labels below {first}, and those detections are left out.",
            "If its classes count from 0, add 1. If they are background, leave them out in detect.",
        ),
    },
    # Files.
    "unreadable-dataset": {"files": _error("{error}", "")},
    "unreadable-annotation": {
        "files": _in_files("error", "Annotations that cannot be read", "Fix or remove them."),
    },
    "unreadable-image": {
        "of a sample": _error(
            "The image of {sample} cannot be read: {error}.", "Correct its path, or replace it."
        ),
        "files": _in_files("error", "Images that cannot be read", "Replace or remove them."),
    },
    "wrong-size": {
        "sample": _warning(
            "{sample} was labelled at a height and width of {declared}, and its image has {size}.",
            "If the dataset's own transform resizes the image, its boxes stay behind: leave the "
            "resize to size=.",
        ),
        "files": _in_files(
            "warning", "Images whose declared size is wrong", "Their own size is used."
        ),
    },
    "missing-image": {
        "files": _in_files(
            "error", "Annotations whose image is missing", "Restore or remove them."
        ),
    },
    "missing-annotation": {
        "files": _in_files("warning", "Images left out for having no annotation", "Label them."),
    },
    "missing-split": {
        "files": _in_files("error", "Splits that are named and not there", "Correct their paths."),
    },
    "missing-label-file": {
        "files": _in_files(
            "warning",
            "Images with no label file, read as having no objects",
            "Label them, or give each an empty file.",
        ),
    },
    "two-readings": {
        "files": _in_files(
            "warning", "Places that can be read in two ways", "Each example says what decides."
        ),
    },
    "left-out": {
        "files": _in_files(
            "warning", "Files and folders left out", "Move them away, or pass one as the path."
        ),
    },
    "unread-values": {
        "files": _in_files(
            "warning", "Values that are not read", "Check that no box depends on them."
        ),
    },
    "unread-shape": {
        "files": _in_files(
            "warning",
            "Shapes left out as no objects with an area",
            "Draw them as boxes to keep them.",
        ),
    },
    "background-class": {
        "files": _in_files(
            "warning",
            "Classes that name the background and have no box",
            "Pass classes= without them.",
        ),
    },
    "parent-category": {
        "files": _in_files(
            "warning",
            "Categories left out as only the others' parent",
            "Name one in classes= to keep it.",
        ),
    },
    "voc-origin": {
        "files": _in_files(
            "warning",
            "VOC boxes with a minimum of 0, where VOC counts from 1",
            "If your tool counts from 0, pass origin=0.",
        ),
    },
    "wrong-area": {
        "files": _in_files(
            "warning",
            "Areas that cannot be their box's",
            "Correct them: COCO's size ranges go by them.",
        ),
    },
    "other-class": {
        "files": _in_files("warning", "Boxes dropped as of another class", "Add it to keep them."),
    },
    "similar-classes": {
        "files": _in_files("warning", "Class names that are nearly the same", "Spell them alike."),
    },
    "shared-id": {
        "files": _in_files("warning", "Ids shared between splits", "Keep each in one split."),
    },
    "shared-image": {
        "files": _in_files(
            "warning", "Identical images shared between splits", "Keep one of each."
        ),
    },
    "duplicate-box": {
        "files": _in_files("warning", "Duplicate boxes", "Remove the copies."),
    },
    "small-box": {
        "files": _in_files(
            "warning", "Boxes under 2 px after the resize", "Train at a larger size."
        ),
    },
}
