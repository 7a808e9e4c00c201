"""The stateless operators, as the methods that Context inherits."""

from .cache import CacheOperators
from .model import ModelOperators, RopeOptions
from .sampling import SamplingOperators

__all__ = ["CacheOperators", "ModelOperators", "RopeOptions", "SamplingOperators"]
