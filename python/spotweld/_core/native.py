"""Loads the compiled library."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import tvm_ffi

import spotweld

_FILE_NAME = "libspotweld_ffi.so"


def _find_library() -> Path:
    # An editable install spreads the package over two folders: its source and its built files.
    for folder in spotweld.__path__:
        if (path := Path(folder, _FILE_NAME)).exists():
            return path
    raise ImportError(f"spotweld is not built: {_FILE_NAME} is missing. Run `pip install .`.")


# It links libgomp and libtvm_ffi, and gets the copies that the imports above have loaded.
_MODULE = tvm_ffi.load_module(str(_find_library()))
tvm_ffi.register_global_func("spotweld.get_num_threads", torch.get_num_threads, override=True)


def export(name: str) -> Callable[..., Any]:
    """One of the functions of src/bindings."""
    function: Callable[..., Any] = _MODULE.get_function(name)
    return function


BUILD: dict[str, str] = {str(key): str(value) for key, value in export("build_info")().items()}
