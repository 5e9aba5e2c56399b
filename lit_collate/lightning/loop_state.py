"""Setting a checkpoint's loop counters to the place where the data stands.

When ``max_time``, ``should_stop`` or ``max_steps`` ends an epoch early, Lightning counts it as
done. A checkpoint's counters also depend on the hook in which it was written.
"""

from typing import Any

from lit_collate.lightning.resume import SavedPosition

_STAGES = ("ready", "started", "processed", "completed")


def align_loop(checkpoint: dict[str, Any], position: SavedPosition, replayed: int) -> None:
    """``replayed`` batches were trained on after ``position``, and will be again."""
    loop = checkpoint.get("loops", {}).get("fit_loop")
    if loop is None:
        return
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    epoch, done = position["epoch"], position["batches"]
    # An epoch under way is ready but not started, so that on_train_epoch_start runs again.
    for name in ("total", "current"):
        epochs[name] = dict.fromkeys(_STAGES, epoch) | {"ready": epoch + 1 if done else epoch}
    batches["total"] = dict.fromkeys(_STAGES, batches["total"]["processed"] - replayed)
    batches["current"] = dict.fromkeys(_STAGES, done)
    batches["is_last_batch"] = False
    checkpoint["epoch"] = epoch


def is_mid_epoch(checkpoint: dict[str, Any]) -> bool:
    batches = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
    return bool(batches and batches["current"]["processed"] and not batches["is_last_batch"])
