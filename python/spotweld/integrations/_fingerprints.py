"""The functions of other libraries whose work Spotweld does, as they were when we read them.

A fingerprint is a hash of a function's parameters and statements. It is the same under every
version of Python, and whatever the docstrings, comments, annotations, layout and error messages.

When a release changes one, `spotweld.report` gives its new fingerprint. Read the new code, make
ours do the same, and only then add the fingerprint here.
"""

import ast
import hashlib
import inspect
import textwrap
from types import CodeType

_LLAMAS = ("Llama", "Mistral", "Qwen2", "Qwen3")

FINGERPRINTS: dict[str, tuple[str, ...]] = {
    # transformers 5.17 to 5.27. Where there are two, the second is from 5.24 on.
    **{f"{name}RMSNorm.forward": ("02971dc6b52a",) for name in _LLAMAS},
    **{f"{name}MLP.forward": ("161f0b320e9d",) for name in _LLAMAS},
    **{f"{name}DecoderLayer.forward": ("c15830477ccf", "3256d054373a") for name in _LLAMAS},
    "LlamaAttention.forward": ("6dde091bf98e", "1d14f45ef6ea"),
    "apply_rotary_pos_emb": ("3b01726e0882",),
    "rotate_half": ("f5e1f3a81e79",),
    "MistralAttention.forward": ("b58ae88232a2", "1092446e688a"),
    "Qwen2Attention.forward": ("f1485cc8b9b3", "32cd7664501d"),
    "Qwen3Attention.forward": ("2253fc90bc7e", "851c0e1ea040"),
    "GPT2Block.forward": ("afdffb642f4c", "19dcd2725229"),
    "GPT2Attention.forward": ("44befc3bc5b0", "104e2facd100"),
    "GPT2MLP.forward": ("227fe5d1a08e",),
    "Conv1D.forward": ("d0301a4c0bab",),
    "SiLUActivation.forward": ("33d3e0aa0cc8",),
    "GELUActivation.forward": ("3a0d13b3e46b",),
    "GELUTanh.forward": ("3a0d13b3e46b",),
    "NewGELUActivation.forward": ("495432bab043",),
    "sdpa_attention_forward": (
        "38242248814a",
        "e546817d0782",
        "4565764dcb11",
        "cf39a9532457",
        "8e9c036a933e",
    ),
    # diffusers 0.43
    "WanTransformerBlock.forward": ("e8f4d6924609",),
    "WanTimeTextImageEmbedding.forward": ("8a070a6ca0fb",),
    "WanAttention.forward": ("59a8e1bbe527",),
    "WanAttnProcessor.__call__": ("b6b22e0467cf",),
    "_get_qkv_projections": ("414f5555dc62",),
    "_get_added_kv_projections": ("6eccf889337e",),
    "FeedForward.forward": ("acc247bd8854",),
    "GELU.forward": ("ff239bb7f29b",),
    "GELU.gelu": ("ddb08f38dcf7",),
    "FP32LayerNorm.forward": ("b3854b436e09",),
}
"""By qualified name. A helper that is listed here is checked with each function that calls it."""

_IGNORED_FIELDS = ("annotation", "returns", "decorator_list", "type_comment", "kind", "ctx")


def fingerprint(code: CodeType) -> str | None:
    """None if its source cannot be read."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return None
    return hashlib.sha256(repr(_meaning(tree)).encode()).hexdigest()[:12]


def _meaning(node: object) -> object:
    """Empty fields are left out, as each version of Python adds some."""
    if isinstance(node, list):
        return [_meaning(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Raise):
        return "Raise"
    if isinstance(node, ast.AnnAssign) and node.value is not None:
        return _meaning(ast.Assign([node.target], node.value))
    if not isinstance(node, ast.AST):
        return node
    fields = [
        (name, _meaning(value))
        for name, value in ast.iter_fields(node)
        if name not in _IGNORED_FIELDS and value not in (None, [])
    ]
    return type(node).__name__, sorted(fields)


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
