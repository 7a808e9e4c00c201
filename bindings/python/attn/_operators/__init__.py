"""The stateless operators, as the methods that Context inherits."""

from .cache import CacheOperators
from .model import ModelOperators, RopeOptions
from .recurrent import RecurrentOperators, StateBatch
from .sampling import SamplingOperators
from .sparse import SparseOperators

__all__ = [
    "CacheOperators",
    "ModelOperators",
    "RecurrentOperators",
    "RopeOptions",
    "SamplingOperators",
    "SparseOperators",
    "StateBatch",
]
