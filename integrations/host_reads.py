"""What a CUDA graph demands of the code that it captures, checked on the CPU."""

import torch

_READS = "item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__index__"


class NoHostReads(torch.overrides.TorchFunctionMode):
    """Fails if the host reads one of these tensors, or any that was computed from them.

    `trace` has the name and shape of each result, which a graph would freeze.
    """

    def __init__(self, *tensors):
        super().__init__()
        self.on_device, self.trace = list(tensors), []

    def __torch_function__(self, function, _types, args=(), keywords=None):
        result = function(*args, **(keywords or {}))
        operands = [*args, *(y for x in args if isinstance(x, tuple) for y in x)]
        if any(x is tensor for x in operands for tensor in self.on_device):
            assert function.__name__ not in _READS
            if isinstance(result, torch.Tensor):
                self.on_device.append(result)
                self.trace.append((function.__name__, result.shape))
        return result
