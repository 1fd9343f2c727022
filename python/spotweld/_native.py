"""Loads the compiled library."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm_ffi

import spotweld

_FILE_NAME = "libspotweld_ffi.so"


def _find_library() -> Path:
    # An editable install spreads the package over two folders: its source and its built files.
    for folder in spotweld.__path__:
        if (path := Path(folder, _FILE_NAME)).exists():
            return path
    raise ImportError(f"spotweld is not built: {_FILE_NAME} is missing. Run `pip install .`.")


_MODULE = tvm_ffi.load_module(str(_find_library()))


def export(name: str) -> Callable[..., Any]:
    """One of the functions of src/bindings."""
    function: Callable[..., Any] = _MODULE.get_function(name)
    return function


BUILD: dict[str, str] = {str(key): str(value) for key, value in export("build_info")().items()}
