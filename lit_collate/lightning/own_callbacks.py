"""Giving a Trainer one of our callbacks."""

from typing import Any

from lightning.pytorch import Callback


def add_callback_once(trainer: Any, kind: type[Callback]) -> None:
    if not any(isinstance(callback, kind) for callback in trainer.callbacks):
        trainer.callbacks.insert(0, kind())
