"""Decide which detections of an image's tiles and of its whole view are one object.

A detection that reaches an inner edge of its tile is *cut*: it may be only a part of its object.
All boxes here are in the original image's pixels, and only those of one class are compared.
"""

from typing import NamedTuple

import numpy as np
import shapely

from lit_collate.structures.boxes import box_areas

_SAME = 0.5
"""The overlap from which two boxes show one object."""
_MEETING = 0.15
"""That for two cut parts. The boxes of a slanted object's parts share only a corner."""
_INSIDE = 0.8
"""The share of a loose part that lies in the box of its object."""
_TRUSTED = 0.5
"""A detection with less than this share of another's score has no say about that one."""
_EDGE = 0.02
"""The share of a tile within which a box reaches its edge. Models stop a little short."""
_BLUR = 2
"""By how many of its own pixels a view may miss the side of an object."""
_OUTWARDS = np.array([-1, -1, 1, 1])


class Found(NamedTuple):
    """Detections, with one row each."""

    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    views: np.ndarray
    """The number of each one's view. The whole view is 0, and the tiles follow."""
    rows: np.ndarray
    """Each one's number among the detections of all views."""

    def select(self, chosen: np.ndarray) -> "Found":
        return Found(*(column[chosen] for column in self))


class Merged(NamedTuple):
    """An image's objects, best first."""

    boxes: np.ndarray
    scores: np.ndarray
    rows: np.ndarray
    """The detection that saw most of each object. It gives the label, keypoints and corners."""
    parts: np.ndarray
    """``(P, 2)``: an object and a detection, for all detections whose masks make up the object."""


def merge(found: Found, windows: np.ndarray, pixels: np.ndarray) -> Merged:
    """Give each object once.

    ``windows`` is the box that each view shows, and ``pixels`` the size of one of its pixels.
    """
    found = found._replace(boxes=_clip(found.boxes, windows[found.views]))
    found = found.select((_areas(found.boxes) > 0) & np.isfinite(found.scores))
    reach = max(_BLUR * pixels[1], _EDGE * (windows[1, 2:] - windows[1, :2]).max())
    blur = _BLUR * pixels[0]
    is_inner = np.abs(windows - _hulls(windows, np.zeros(len(windows), int), 1)) > pixels[1] / 2
    edges = np.where(is_inner, windows, _OUTWARDS * np.inf)
    interiors = edges - _OUTWARDS * reach
    tiles, whole = found.select(found.views > 0), found.select(found.views == 0)

    # What a tile sees in full is left to that tile.
    is_cut = (tiles.boxes - interiors[tiles.views]) * _OUTWARDS > 0
    is_needed = ~is_cut.any(axis=1) | ~_in_a_tile(tiles.boxes, windows[1:], interiors[1:])
    tiles, is_cut = tiles.select(is_needed), is_cut[is_needed]

    limits = np.where(is_cut, edges[tiles.views], _OUTWARDS * np.inf)
    groups = _group(tiles, _links(tiles, limits), is_cut.any(axis=1))
    objects, is_complete, parts = _join(tiles, groups, is_cut, reach)
    objects = _with_shapes_of(whole, objects, found)
    whole = whole.select(~_in_a_tile(whole.boxes, windows[1:], interiors[1:] + _OUTWARDS * blur))
    whole = whole.select(~_is_explained(whole, objects.select(is_complete), blur))

    both = Found(*map(np.concatenate, zip(objects, whole)))
    is_loose = np.concatenate([~is_complete, np.zeros(len(whole.rows), bool)])
    kept = np.flatnonzero(~_is_redundant(both, is_loose))
    kept = kept[np.argsort(-both.scores[kept], kind="stable")]
    places = np.full(len(both.rows), -1)
    places[kept] = np.arange(len(kept))
    own_parts = np.column_stack([np.arange(len(objects.rows), len(both.rows)), whole.rows])
    parts = np.concatenate([parts, own_parts])
    parts[:, 0] = places[parts[:, 0]]
    return Merged(both.boxes[kept], both.scores[kept], both.rows[kept], parts[parts[:, 0] >= 0])


def _in_a_tile(boxes: np.ndarray, windows: np.ndarray, interiors: np.ndarray) -> np.ndarray:
    rows, tiles = _touching(boxes, windows)
    is_inside = ((boxes[rows] - interiors[tiles]) * _OUTWARDS <= 0).all(axis=1)
    return _marked(rows[is_inside], len(boxes))


def _links(found: Found, limits: np.ndarray) -> np.ndarray:
    """List the pairs from different tiles that agree on what both see, the surest first.

    ``limits`` are the edges that cut each detection, past which it says nothing.
    """
    a, b = _neighbours(found, found)
    is_pair = found.views[a] < found.views[b]
    a, b = a[is_pair], b[is_pair]
    first, second = _clip(found.boxes[a], limits[b]), _clip(found.boxes[b], limits[a])
    shared, areas = _areas(_clip(first, second)), np.stack([_areas(first), _areas(second)])
    is_cut = np.isfinite(limits).any(axis=1)[np.stack([a, b])]
    part = np.where(is_cut, areas, np.inf).min(axis=0)
    overlap = _iou(first, second)
    agree = (overlap >= _SAME) | (shared > part * np.where(is_cut.all(axis=0), _MEETING, _INSIDE))
    order = np.argsort(-overlap * found.scores[a] * found.scores[b], kind="stable")
    return np.column_stack([a, b])[order[agree[order]]]


def _group(found: Found, links: np.ndarray, is_cut: np.ndarray) -> np.ndarray:
    """Number the objects that the links make, and give each detection's.

    An object has at most one detection of each view, since the model has told those apart. Nor
    does a cut detection tie together two objects that were each seen in full.
    """
    groups, views, cut = list(range(len(is_cut))), found.views.tolist(), is_cut.tolist()
    members = {row: {views[row]: row} for row in np.unique(links).tolist()}
    is_full = (~is_cut).tolist()
    for a, b in links.tolist():
        small, large = groups[a], groups[b]
        if len(members[small]) > len(members[large]):
            small, large = large, small
        if is_full[small] and is_full[large] and (cut[a] or cut[b]):
            continue
        if members[large].keys().isdisjoint(members[small].keys()):
            for row in members[small].values():
                groups[row] = large
            members[large] |= members.pop(small)
            is_full[large] |= is_full[small]
    return np.unique(np.array(groups, int), return_inverse=True)[1]


def _join(
    found: Found, groups: np.ndarray, is_cut: np.ndarray, reach: float
) -> tuple[Found, np.ndarray, np.ndarray]:
    """Make an object of each group: its best uncut detection, or else the union of its parts.

    Also gives whether all four sides of each object were seen, and `Merged.parts`.
    """
    count = groups.max(initial=-1) + 1
    best = found.scores[_best_of(groups, found.scores)]
    is_trusted = found.scores >= np.minimum(best, _TRUSTED * best)[groups]
    is_full = is_trusted & ~is_cut.any(axis=1)
    merit = np.where(is_full, found.scores, _areas(found.boxes))
    leads = _best_of(groups, merit, is_full, is_trusted)
    is_part = _marked(leads, len(groups)) | (is_trusted & ~is_full[leads][groups])
    parts, owners = found.select(is_part), groups[is_part]
    boxes = _hulls(parts.boxes, owners, count)
    is_seen = np.zeros((count, 4), bool)
    is_side = ~is_cut[is_part] & (np.abs(parts.boxes - boxes[owners]) <= reach)
    np.logical_or.at(is_seen, owners, is_side)
    scores = np.where(is_full[leads], found.scores[leads], best)
    objects = found.select(leads)._replace(boxes=boxes, scores=scores)
    return objects, np.all(is_seen, axis=1), np.column_stack([owners, parts.rows])


def _with_shapes_of(whole: Found, objects: Found, found: Found) -> Found:
    """Take keypoints and corners from the whole view, where no tile sees most of an object."""
    a, b = _neighbours(objects, whole)
    seen = _areas(found.boxes[found.rows.searchsorted(objects.rows[a])])
    overlap = _iou(objects.boxes[a], whole.boxes[b])
    is_better = (seen < 0.95 * _areas(objects.boxes[a])) & (overlap >= _SAME)
    is_better &= whole.scores[b] >= _TRUSTED * objects.scores[a]
    a, b = a[is_better], b[is_better]
    chosen, rows = _best_of(a, overlap[is_better]), objects.rows.copy()
    rows[a[chosen]] = whole.rows[b[chosen]]
    return objects._replace(rows=rows)


def _is_explained(whole: Found, objects: Found, blur: float) -> np.ndarray:
    """Mark what is only a blurred sight of the tiles' objects: of one, of a piece or of several."""
    a, b = _neighbours(whole, objects)
    is_trusted = objects.scores[b] >= _TRUSTED * whole.scores[a]
    a, b = a[is_trusted], b[is_trusted]
    covered = _hulls(_clip(objects.boxes[b], whole.boxes[a]), a, len(whole.rows))
    is_same = _marked(a[_iou(whole.boxes[a], objects.boxes[b]) >= _SAME], len(whole.rows))
    return is_same | (np.abs(covered - whole.boxes) <= blur).all(axis=1)


def _is_redundant(found: Found, is_loose: np.ndarray) -> np.ndarray:
    """Mark the loose parts of larger objects, and the loser where tiles and whole view agree."""
    is_whole = found.views == 0
    candidates = np.flatnonzero(is_loose | is_whole)
    a, b = _neighbours(found.select(candidates), found)
    a = candidates[a]
    ours, theirs = found.boxes[a], found.boxes[b]
    is_part = is_loose[a] & (_areas(_clip(ours, theirs)) >= _INSIDE * _areas(ours))
    is_part &= (_areas(theirs) > _areas(ours)) & (found.scores[b] >= _TRUSTED * found.scores[a])
    is_twin = is_whole[a] & ~is_whole[b] & (_iou(ours, theirs) >= _SAME)
    losers = np.where(found.scores[a] >= _TRUSTED * found.scores[b], b, a)
    return _marked(np.concatenate([a[is_part], losers[is_twin]]), len(is_loose))


def _neighbours(first: Found, second: Found) -> tuple[np.ndarray, np.ndarray]:
    """Give the rows of the pairs of one class whose boxes touch."""
    a, b = _touching(first.boxes, second.boxes)
    is_alike = first.labels[a] == second.labels[b]
    return a[is_alike], b[is_alike]


def _touching(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return shapely.STRtree(shapely.box(*second.T)).query(shapely.box(*first.T))


def _best_of(groups: np.ndarray, *merits: np.ndarray) -> np.ndarray:
    """Give the best row of each group. The last of the ``merits`` counts most."""
    order = np.lexsort([-merit.astype(float) for merit in merits])
    return order[np.unique(groups[order], return_index=True)[1]]


def _hulls(boxes: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """Give the box around each group's boxes."""
    farthest = np.full((count, 4), -np.inf)
    np.maximum.at(farthest, groups, boxes * _OUTWARDS)
    return farthest * _OUTWARDS


def _clip(boxes: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return np.minimum(boxes * _OUTWARDS, limits * _OUTWARDS) * _OUTWARDS


def _areas(boxes: np.ndarray) -> np.ndarray:
    return np.where((boxes[:, 2:] > boxes[:, :2]).all(axis=1), box_areas(boxes), 0)


def _iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    shared = _areas(_clip(first, second))
    return shared / np.maximum(_areas(first) + _areas(second) - shared, 1e-12)


def _marked(rows: np.ndarray, count: int) -> np.ndarray:
    return np.bincount(rows, minlength=count) > 0
