"""Finds the modules in what a user passes, which may be a module or a pipeline."""

from torch import nn


def roots_of(model: object) -> dict[str, nn.Module]:
    """The top-level modules by name: the model itself, or the components of a pipeline."""
    if isinstance(model, nn.Module):
        return {"": model}
    parts = getattr(model, "components", None) or {"model": getattr(model, "model", None)}
    return {name: part for name, part in parts.items() if isinstance(part, nn.Module)}


def denoisers_of(model: object) -> list[str] | None:
    """The names of a diffusers pipeline's denoisers, or None if `model` is no such pipeline."""
    if isinstance(model, nn.Module):
        return None
    names = [name for name in roots_of(model) if "transformer" in name or "unet" in name]
    return names if names or "scheduler" in getattr(model, "components", ()) else None
