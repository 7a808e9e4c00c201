"""./dev puts SGLang, an installed libattn and the folder above this one on PYTHONPATH."""

import cpu_shim  # noqa: F401
