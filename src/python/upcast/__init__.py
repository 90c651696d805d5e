"""Fine-tunes Hugging Face models, by running the `upcast` program.

    run = upcast.train("job.yaml", ranks=2, train={"epochs": 3})
    run.generate("Please send two chairs to Oslo.")
    run.merge()

The program imports this package whenever it prepares text, so each name is loaded on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "Answer",
    "InputError",
    "NumericalError",
    "Report",
    "Run",
    "StoppedError",
    "UpcastError",
    "train",
]

if TYPE_CHECKING:
    from .errors import InputError, NumericalError, StoppedError, UpcastError
    from .results import Answer, Report
    from .runs import Run
    from .training import train

    __version__: str
else:
    _MODULES = {"train": "training", "Run": "runs", "Answer": "results", "Report": "results"}

    def __getattr__(name):
        if name == "__version__":
            return import_module(".program", __name__).version()
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_MODULES.get(name, 'errors')}", __name__), name)

    def __dir__():
        return [*globals(), *__all__, "__version__"]
