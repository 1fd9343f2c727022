"""Offers `attention` to transformers and diffusers, under the name "spotweld".

Each registration waits until the program imports the module that has the registry. It runs in the
middle of that library's imports, so no file here imports either library at its top.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from spotweld._backends import diffusers_attention, transformers_attention, transformers_masks
from spotweld._patching.imports import when_imported

NAME = "spotweld"


def register() -> None:
    for name, add in (
        ("transformers.modeling_utils", _add_attention_function),
        ("transformers.masking_utils", _add_mask_function),
        ("diffusers.models.attention_dispatch", _add_diffusers_backend),
    ):
        when_imported(name, partial(_add_if_possible, add))


def _add_if_possible(add: Callable[[Any], None], module: Any) -> None:
    """A release that lacks the registry must still be imported. It then refuses our name."""
    try:
        add(module)
    except (AttributeError, TypeError) as error:
        logging.getLogger("spotweld").info("%s has no attention of ours: %s", module, error)


def _add_attention_function(modeling_utils: Any) -> None:
    modeling_utils.AttentionInterface.register(NAME, transformers_attention.attend)


def _add_mask_function(masking_utils: Any) -> None:
    masking_utils.AttentionMaskInterface.register(NAME, transformers_masks.make_mask)


def _add_diffusers_backend(dispatch: Any) -> None:
    """diffusers accepts only the names in its enum, and an enum has no public way to gain one."""
    names = dispatch.AttentionBackendName
    member: Any = str.__new__(names, NAME)
    member._name_, member._value_ = NAME.upper(), NAME
    dispatch._AttentionBackendRegistry.register(member)(diffusers_attention.attend)
    type.__setattr__(names, member._name_, member)
    names._member_map_[member._name_] = names._value2member_map_[NAME] = member
    names._member_names_.append(member._name_)
