"""Learn any pixel-wise task from about ten labelled images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unidense_pl.errors import UserError

if TYPE_CHECKING:
    from unidense_pl.predictor.adapt import adapt
    from unidense_pl.predictor.predictor import Predictor, load

__version__ = "0.4.0"
__all__ = ["Predictor", "UserError", "adapt", "load"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `unidense-pl --help` should not pay.
    if name in __all__:
        return getattr(import_module(f"unidense_pl.predictor.{'adapt' if name == 'adapt' else 'predictor'}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
