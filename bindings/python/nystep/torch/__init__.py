"""The PyTorch binding."""

from nystep.torch._optimizer import Optimizer, unwrap

__all__ = ["Optimizer", "unwrap"]
# Pickles name the class by its public module path.
Optimizer.__module__ = __name__
