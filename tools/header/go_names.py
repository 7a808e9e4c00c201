"""The names that the header's types, calls and constants have in Go."""

import re

from description import INTEGERS, Enum, Function, Handle, Header, HeaderError, Struct, Variable

# The words that Go does not just capitalise.
SPELLINGS = {
    "alibi": "ALiBi",
    "ctx": "Context",
    "dtype": "DType",
    "e2m1x2": "E2M1x2",
    "ids": "IDs",
    "nan": "NaN",
    "rope": "RoPE",
    "silu": "SiLU",
}
CAPITALS = re.compile(r"cpu|csr|cuda|gelu|id|kv|lse|ok|qk|rms|(bf|sm|e\d+m)\d+")

# The calls whose names the rules below would make misleading.
RENAMED = {
    "attn_ctx_status": "Check",
    "attn_plan_status": "Check",
    "attn_dtype_name": "String",
    "attn_status_name": "Error",
}

SCALARS = {
    **{name: name.removesuffix("_t") for name in INTEGERS},
    "float": "float32",
    "char": "string",
}


def exported(name: str) -> str:
    """Turns attn_kv_write, ATTN_KV_WRITE and kv_write into KVWrite. Q8_0 stays as it is."""
    return "".join(
        word.upper() if CAPITALS.fullmatch(word) else SPELLINGS.get(word, word.capitalize())
        for word in re.split(r"(?<!^q\d)_", name.lower().removeprefix("attn_"))
    )


def go_type(base: str) -> str:
    return SCALARS.get(base) or exported(base)


def receiver(header: Header, function: Function) -> str:
    """The type of a function's first parameter if that is a handle or an enum, or else ""."""
    if not function.parameters:
        return ""
    base = function.parameters[0].type.base
    return base if header.find(Handle, base) or header.find(Enum, base) else ""


def call_name(header: Header, function: Function) -> str:
    """A method's name does not repeat its type's."""
    if function.name.endswith("_create"):
        return "New" + exported(function.name.removesuffix("_create"))
    name = function.name.removeprefix(f"{receiver(header, function)}_")
    return RENAMED.get(function.name) or exported(name)


def flag_prefix(field: Variable) -> str:
    """What a uint32_t field's flags start with, by its comment: ATTN_RUN_ for `ATTN_RUN_*`."""
    match = re.match(r"ATTN_\w+", field.doc)
    return match[0] if match and field.type.base == "uint32_t" else ""


def flags_of(header: Header, field: Variable) -> Enum | None:
    if not (prefix := flag_prefix(field)):
        return None
    for enum in header.all(Enum):
        if enum.constants[0].name.startswith(prefix):
            return enum
    raise HeaderError(f"the comment of `{field}` names the flags {prefix}, and no enum has them")


def enum_type(header: Header, enum: Enum) -> str:
    """The type of an enum's constants, or "" if they are plain numbers."""
    if enum.name:
        return exported(enum.name)
    for struct in header.all(Struct):
        for field in struct.fields:
            if flags_of(header, field) is enum:
                return exported(flag_prefix(field)) + "Flags"
    return ""
