"""Learn any pixel-wise task from about ten labelled images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unidense_pl.errors import UserError

if TYPE_CHECKING:
    from unidense_pl.language.api import segmenter
    from unidense_pl.predictor.adapt import adapt
    from unidense_pl.predictor.predictor import Predictor, load
    from unidense_pl.predictor.suggestion import suggest

__version__ = "0.4.0"
__all__ = ["Predictor", "UserError", "adapt", "load", "segmenter", "suggest"]
_MODULES = {
    "Predictor": "predictor.predictor",
    "adapt": "predictor.adapt",
    "load": "predictor.predictor",
    "segmenter": "language.api",
    "suggest": "predictor.suggestion",
}


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `unidense-pl --help` should not pay.
    if name in _MODULES:
        return getattr(import_module(f"unidense_pl.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
