"""The base of the header's enums."""

from __future__ import annotations

import enum
from typing import Any


class OpenEnum(enum.IntEnum):
    """It also takes values without a name, which a later library may return."""

    @classmethod
    def _missing_(cls, value: object) -> Any:
        if not isinstance(value, int):
            return None
        member = int.__new__(cls, value)
        member._name_, member._value_ = str(value), value
        return member

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """By value. Early releases of Python 3.11 pickle by name."""
        return type(self), (self._value_,)
