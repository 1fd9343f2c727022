"""An operator's arguments, as its binding in src/bindings/ffi declares them."""

from dataclasses import dataclass
from typing import NamedTuple

from spotweld._core import native


class Argument(NamedTuple):
    name: str
    kind: str
    """One of Tensor, int, float, bool and str."""
    is_written: bool
    is_optional: bool


@dataclass(frozen=True)
class Schema:
    name: str
    """Of the native export, and of the operator in `torch.ops.spotweld`."""
    operator: str
    """The public function that errors name."""
    tensors: tuple[Argument, ...]
    scalars: tuple[Argument, ...]
    takes_scratch: bool


def read_schema(name: str) -> Schema:
    operator, tensors, scalars, takes_scratch = native.export(f"{name}_schema")()
    return Schema(
        name, str(operator), tuple(map(_parse, tensors)), tuple(map(_parse, scalars)), takes_scratch
    )


def _parse(declaration: str) -> Argument:
    kind, name = declaration.split()
    return Argument(name, kind.rstrip("!?"), "!" in kind, "?" in kind)
