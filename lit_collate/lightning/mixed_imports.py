"""One clear line for users of the package ``pytorch_lightning``."""

import sys

_TYPE_CHECKS = (
    "pytorch_lightning.trainer.",
    "pytorch_lightning.utilities.compile",
    "pytorch_lightning.utilities.model_helpers",
)


class NeedsLightning:
    """``pytorch_lightning`` has its own copies of Lightning's classes. Its Trainer tests ours with
    ``isinstance``, and then fails with "Expected a parent". That test, which reads ``__class__``,
    is all that it asks of our objects first, so this is where to say what is wrong."""

    @property
    def __class__(self) -> type:
        if sys._getframe(1).f_globals.get("__name__", "").startswith(_TYPE_CHECKS):
            raise TypeError(
                f"{type(self).__name__} needs the package lightning: replace `import "
                "pytorch_lightning as pl` with `import lightning.pytorch as pl`."
            )
        return type(self)

    @__class__.setter
    def __class__(self, cls: type) -> None:  # FSDP and parametrizations swap a module's class
        vars(object)["__class__"].__set__(self, cls)
