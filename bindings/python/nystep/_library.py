"""The shared library, declared to cffi by its own C header. cffi releases the GIL during every call."""

import os
import re
import sys
from pathlib import Path
from typing import Any

import cffi

_PACKAGE = Path(__file__).parent
_LIBRARY_NAME = {"darwin": "lib_native.dylib", "win32": "_native.dll"}.get(sys.platform, "lib_native.so")
LIBRARY = Path(os.environ.get("NYSTEP_LIBRARY") or _PACKAGE / "_native" / _LIBRARY_NAME)


def extract_declarations(header: str) -> str:
    """Returns `header` without the parts that cffi cannot parse: C++ sections, and directives other than constants."""
    header = re.sub(r"#ifdef __cplusplus.*?#endif[^\n]*", "", header, flags=re.DOTALL)
    return re.sub(r"^#(?!define NYS_\w+ \d+$).*", "", header, flags=re.MULTILINE)


ffi: Any = cffi.FFI()
ffi.cdef(extract_declarations((_PACKAGE / "nystep.h").read_text(encoding="utf-8")))
lib: Any = ffi.dlopen(str(LIBRARY))

DTYPE_CODES: dict[str, int] = {
    "float32": lib.NYS_F32,
    "float64": lib.NYS_F64,
    "bfloat16": lib.NYS_BF16,
    "float16": lib.NYS_F16,
    "int64": lib.NYS_I64,
}
"""The C API's dtype codes, keyed by the names that NumPy, JAX and PyTorch share."""
DTYPE_NAMES = {code: name for name, code in DTYPE_CODES.items()}


def create_struct(name: str, /, **fields: object) -> Any:
    """Creates the struct `name` as its _INIT macro does, and sets `fields`. The caller keeps their memory alive."""
    return ffi.new(f"{name} *", {"size": ffi.sizeof(name), **fields})
