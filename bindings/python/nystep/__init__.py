"""An optimizer runtime for NumPy, PyTorch (`nystep.torch`) and JAX (`nystep.jax`)."""

import importlib
from types import ModuleType

from nystep._errors import ArgumentError, Error, FileError, NonFiniteError, OutOfMemoryError
from nystep._handle import ParamReport, Report
from nystep._library import ffi, lib
from nystep._numpy import Optimizer
from nystep._skips import SkippedStepWarning
from nystep.eigen import CancelledError, Eigenpairs, NotConvergedError, SingularTriplets, Stream, eigs, nystrom, svds

__all__ = [
    "ArgumentError",
    "CancelledError",
    "Eigenpairs",
    "Error",
    "FileError",
    "NonFiniteError",
    "NotConvergedError",
    "Optimizer",
    "OutOfMemoryError",
    "ParamReport",
    "Report",
    "SingularTriplets",
    "SkippedStepWarning",
    "Stream",
    "eigs",
    "nystrom",
    "svds",
]
__version__: str = ffi.string(lib.nys_version()).decode()


def __getattr__(name: str) -> ModuleType:
    """Imports a framework's binding on first access, because each import takes seconds."""
    if name in ("jax", "torch"):
        return importlib.import_module(f"nystep.{name}")
    raise AttributeError(f"module 'nystep' has no attribute {name!r}")
