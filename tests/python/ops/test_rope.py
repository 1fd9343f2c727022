"""What the RoPE operators promise beyond the table in operators.py."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from checks import check_rope
from helpers import DTYPES, LAYOUTS, assert_same_bits, offset, raises_fault, short_name
from spotweld import apply_rotary_pos_emb, precompute_rope_embeddings, qk_norm_rope


def rope(*tensors, **arguments):
    return (qk_norm_rope if "q_weight" in arguments else apply_rotary_pos_emb)(
        *tensors, **arguments
    )


def problem(tokens, heads, head_dim, device, dtype=torch.bfloat16, norm=None, pairs=None):
    def random(*shape):
        return torch.randn(shape, device=device).to(dtype)

    cos, sin = precompute_rope_embeddings(
        tokens[-1], 2 * pairs if pairs is not None else head_dim, device=device
    )
    arguments = {name: random(*tokens, n, head_dim) for name, n in zip("qk", heads, strict=True)}
    if norm:
        for name, count in zip(("q_weight", "k_weight"), heads, strict=True):
            arguments[name] = random(head_dim * (count if norm == "across heads" else 1))
    return arguments | {"cos": cos, "sin": sin}


every_norm = pytest.mark.parametrize("norm", [None, "per head", "across heads"])


def test_a_quarter_turn(device):
    q = torch.tensor([[[1.0, 2, 3, 4, 5]]], device=device)
    cos, sin = torch.tensor([[[0.0, 1]], [[1, 0]]], device=device)
    assert apply_rotary_pos_emb(q, q, cos, sin)[0].tolist() == [[[-3, 2, 1, 4, 5]]]
    assert apply_rotary_pos_emb(q, q, cos, sin, interleaved=True)[1].tolist() == [
        [[-2, 1, 3, 4, 5]]
    ]


@given(
    tokens=st.lists(st.integers(1, 4), min_size=1, max_size=2),
    heads=st.tuples(st.integers(1, 12), st.integers(1, 12)),
    head_dim=st.one_of(st.integers(1, 70), st.integers(1, 20).map(lambda packs: 8 * packs)),
    dtype=st.sampled_from(DTYPES),
    norm=st.sampled_from([None, "per head", "across heads"]),
    interleaved=st.booleans(),
    data=st.data(),
)
def test_any_mix_of_forms(device, tokens, heads, head_dim, dtype, norm, interleaved, data):
    pairs = data.draw(st.sampled_from([head_dim // 2, head_dim // 32 * 8, head_dim // 3]))
    arguments = problem(tokens, heads, head_dim, device, dtype, norm, pairs)
    batch, length = (1, *tokens)[-2:]
    table_shape = (*data.draw(st.sampled_from([(), (1,), (batch,)])), length + 2, pairs)
    table_dtype = data.draw(st.sampled_from([dtype, torch.float32]))
    for name in ("cos", "sin"):
        arguments[name] = torch.randn(table_shape, device=device).to(table_dtype)
    if ids_shape := data.draw(st.sampled_from([None, (length,), (1, length), (batch, length)])):
        ids_dtype = data.draw(st.sampled_from([torch.int32, torch.int64]))
        arguments["position_ids"] = torch.randint(
            length + 2, ids_shape, dtype=ids_dtype, device=device
        )
    expected = rope(**arguments, interleaved=interleaved)
    check_rope(expected, **arguments, interleaved=interleaved)
    layouts = st.sampled_from([torch.clone, *LAYOUTS])
    moved = {name: data.draw(layouts)(tensor) for name, tensor in arguments.items()}
    assert_same_bits(rope(**moved, interleaved=interleaved, inplace=True), expected)


@every_norm
@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
@pytest.mark.parametrize(
    ("heads", "head_dim"), [((40, 8), 128), ((129, 1), 64), ((40, 40), 128), ((3, 2), 1024)]
)
def test_a_large_batch_has_the_bits_of_a_small_one(norm, dtype, heads, head_dim, gpu):
    arguments = problem((2, 500), heads, head_dim, gpu, dtype, norm)
    whole = rope(**arguments)
    check_rope(whole, **arguments)
    assert_same_bits(rope(**arguments | {"q": offset(arguments["q"])}), whole)
    few = {name: arguments[name][1:, :2] for name in "qk"}
    assert_same_bits(rope(**arguments | few), [t[1:, :2] for t in whole])


@every_norm
@pytest.mark.parametrize("compile_it", [False, True], ids=["eager", "compiled"])
def test_in_place_on_a_packed_qkv(norm, compile_it, default_device):
    def rotate(qkv):
        q, k = qkv[:, :, :8], qkv[:, :, 8:10]
        result = rope(q, k, **others, inplace=True)
        assert result[0] is q
        assert result[1] is k

    others = problem((2, 5), (8, 2), 128, default_device, norm=norm)
    q, k = others.pop("q"), others.pop("k")
    v = torch.randn_like(k)
    qkv = torch.cat([q, k, v], 2)
    torch.compiler.reset()
    (torch.compile(rotate, fullgraph=True) if compile_it else rotate)(qkv)
    assert_same_bits(qkv, torch.cat([*rope(q, k, **others), v], 2))


def test_no_key_heads(device):
    arguments = problem((3,), (2, 0), 64, device, norm="across heads")
    q, k = rope(**arguments)
    assert k.shape == (3, 0, 64)
    assert_same_bits(
        q, rope(**arguments | {"k": arguments["q"], "k_weight": arguments["q_weight"]})[0]
    )


@pytest.mark.parametrize("head_dim", [64, 66])
@pytest.mark.parametrize("norm", [None, "across heads"])
@pytest.mark.parametrize("position", [-1, 4, 2**40])
def test_a_position_outside_the_table_is_a_fault(position, norm, head_dim, device):
    arguments = problem((4,), (2, 1), head_dim, device, norm=norm)
    before = arguments["q"].clone()
    ids = torch.tensor([0, 9, 1, 9, 2, 9, position], device=device)[::2]
    with raises_fault(f"position_ids must be at least 0 and below 4, got {position}(,|$)"):
        rope(**arguments, position_ids=ids, inplace=True)
    if device.type == "cpu":
        assert_same_bits(arguments["q"], before)
    ids[-1] = 3
    assert_same_bits(rope(**arguments, position_ids=ids), rope(**arguments))


@pytest.mark.parametrize("head_dim", [64, 66])
def test_a_position_outside_the_table_gives_nan_on_the_gpu(head_dim, gpu):
    arguments = problem((4,), (2, 1), head_dim, gpu, pairs=16)
    with raises_fault("position_ids"):
        result = rope(**arguments, position_ids=torch.tensor([0, -1, 2**40, 3], device=gpu))
    for ours, clean in zip(result, rope(**arguments), strict=True):
        assert ours[1:3, :, :32].isnan().all()
        clean[1:3, :, :32] = ours[1:3, :, :32]
        assert_same_bits(ours, clean)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"cos": a["cos"][:4], "sin": a["sin"][:4]}, "cos shape must be at least 5 rows"),
        (
            lambda a: {"cos": a["cos"].repeat(1, 2)},
            "cos shape must be at most head_dim / 2 = 8 wide",
        ),
        (lambda a: {"cos": a["cos"].expand(3, 5, 8)}, r"cos shape must be \[rows, pairs\] or \[2,"),
        (lambda a: {"q": a["q"][0, 0]}, r"q shape must be \[batch, seq_len, heads, head_dim\]"),
        (lambda a: {"k": a["k"][:, :4]}, r"k shape must be \[2, 5, 2, 16\], got \[2, 4, 2, 16\]"),
        (lambda a: {"k": a["k"][0]}, "k rank must be that of q, 4, got 3"),
        (
            lambda a: {"cos": a["cos"].double()},
            "cos dtype must be float32, float16 or bfloat16, got",
        ),
        (lambda a: {"k": None}, "k must be a tensor, got NoneType"),
        (lambda a: {"sin": None}, "sin must be a tensor, got NoneType"),
        (lambda a: {"position_ids": torch.zeros(5)}, "position_ids dtype must be int32 or int64"),
        (lambda a: {"position_ids": torch.zeros(2, 1).long()}, r"position_ids shape must be \[5\]"),
        (
            lambda a: {"q_weight": torch.ones(3)},
            r"q_weight shape must be \[16\] .* or \[64\] across",
        ),
        (lambda a: {"q_weight": torch.ones(64)}, r"k_weight shape must be \[32\], got \[16\]"),
        (lambda a: {"k_weight": torch.ones(32)}, r"k_weight shape must be \[16\], got \[32\]"),
        (lambda a: {"weight_offset": float("nan")}, "weight_offset must be finite"),
        (lambda a: {"inplace": True, "out": (None, None)}, "out must be None with inplace=True"),
        (lambda a: {"k": a["q"], "inplace": True}, "q_out memory must be apart from k"),
        (lambda a: {"k": a["q"], "out": (a["q"], None)}, "q_out memory must be apart from k"),
        (lambda a: {"k": a["q"], "out": (None, a["q"])}, "k_out memory must be apart from q"),
    ],
)
def test_errors_name_the_cause(change, message):
    arguments = problem((2, 5), (4, 2), 16, "cpu", norm="per head")
    with pytest.raises(ValueError, match=f"^qk_norm_rope: {message}"):
        qk_norm_rope(**arguments | change(arguments))
