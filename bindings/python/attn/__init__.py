"""libattn: attention for LLM serving. The header attn.h is the manual; names here follow it."""

from . import constants
from ._attention import attention
from ._cache import Cache
from ._context import Context
from ._kept import release_memory
from ._library import dtype_name, dtype_size, status_name, version
from ._operators import RopeOptions, StateBatch
from ._plan import Plan, RunOptions
from ._streams import Graph, Stream
from ._support import (
    Config,
    DeviceInfo,
    Support,
    Target,
    Variant,
    device_count,
    device_info,
    index_query,
    query,
    recur_query,
    variants,
)
from ._tensor import Tensor
from ._view import View
from .constants import (
    Activation,
    Arch,
    Decay,
    Device,
    DType,
    Fault,
    Input,
    Layout,
    Rule,
    Status,
    Tier,
)
from .errors import (
    DeviceFaultError,
    DriverError,
    Error,
    InvalidArgumentError,
    NoDeviceError,
    OutOfMemoryError,
    UnsupportedError,
)

__all__ = [
    "Activation",
    "Arch",
    "Cache",
    "Config",
    "Context",
    "DType",
    "Decay",
    "Device",
    "DeviceFaultError",
    "DeviceInfo",
    "DriverError",
    "Error",
    "Fault",
    "Graph",
    "Input",
    "InvalidArgumentError",
    "Layout",
    "NoDeviceError",
    "OutOfMemoryError",
    "Plan",
    "RopeOptions",
    "Rule",
    "RunOptions",
    "StateBatch",
    "Status",
    "Stream",
    "Support",
    "Target",
    "Tensor",
    "Tier",
    "UnsupportedError",
    "Variant",
    "View",
    "attention",
    "constants",
    "device_count",
    "device_info",
    "dtype_name",
    "dtype_size",
    "index_query",
    "query",
    "recur_query",
    "release_memory",
    "status_name",
    "variants",
    "version",
]
