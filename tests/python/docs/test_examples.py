"""generate.py and wan_video.py, run on tiny random models that are saved here, with no network."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image, ImageSequence
from torch.fx.experimental.proxy_tensor import make_fx

import spotweld
from saved_models import make_tokenizer, save_wan
from spotweld._blocks import sdpa

EXAMPLES = Path(__file__).parents[3] / "examples"


def import_example(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


generate, wan_video = import_example("generate"), import_example("wan_video")

PROMPT, NEW_TOKENS, POSITIONS = "Weld it", 24, 64
# Large weights make each token depend strongly on those before it, and on their positions.
SIZES = {
    "vocab_size": 257,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": POSITIONS,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
}
GATED = {"intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 32}
# The text outgrows the sliding windows while it is being decoded.
ARCHITECTURES = {
    "llama": GATED,
    "mistral": GATED | {"sliding_window": 12},
    "qwen2": GATED | {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1},
    "qwen3": GATED,
    "gpt2": {},
}
QUANTS = ["fp8-group", "fp8-row"]
WEIGHT_SCHEMES = {None: set(), "fp8-group": {spotweld.FP8_BLOCK}, "fp8-row": {spotweld.FP8_ROW}}
GREEDY = ["--temperature", "0", "--dtype", "float32"]


@pytest.fixture
def accelerated(monkeypatch):
    """The models and pipelines that `accelerate` has returned."""
    results, accelerate = [], spotweld.accelerate

    def recorded(*args, **kwargs):
        results.append(accelerate(*args, **kwargs))
        return results[-1]

    monkeypatch.setattr(spotweld, "accelerate", recorded)
    return results


def weight_schemes(model):
    return {m.scheme for m in model.modules() if isinstance(m, spotweld.nn.QuantizedLinear)}


def save_llm(folder, architecture="llama", chat_template=None, **options):
    options = SIZES | ARCHITECTURES.get(architecture, {}) | options
    config = transformers.AutoConfig.for_model(architecture, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    # The end of text scores 0, far under the best tokens, so it cuts no run short.
    model.get_output_embeddings().weight.data[-1] = 0
    model.save_pretrained(folder)
    make_tokenizer(chat_template=chat_template).save_pretrained(folder)
    return model


def greedy_tokens(model, text=PROMPT, count=NEW_TOKENS):
    ids = torch.tensor([make_tokenizer().encode(text)], device=model.device)
    output = spotweld.accelerate(model).generate(ids, max_new_tokens=count, do_sample=False)
    return output[0, ids.shape[1] :].tolist()


@pytest.fixture
def run_llm(tmp_path, capsys, monkeypatch):
    """Runs generate.py on `tmp_path`. Returns the tokens too, as random bytes make poor text."""
    decode = generate.decode

    def run(*options, device="cpu"):
        tokens = []

        def recorded(*args, **kwargs):
            for token in decode(*args, **kwargs):
                tokens.append(token)
                yield token

        monkeypatch.setattr(generate, "decode", recorded)
        capsys.readouterr()
        common = ["--prompt", PROMPT, "--max-new-tokens", str(NEW_TOKENS)]
        generate.main([str(tmp_path), *common, "--device", torch.device(device).type, *options])
        return tokens, capsys.readouterr()

    return run


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_text_is_that_of_generate(architecture, default_device, run_llm, tmp_path):
    expected = greedy_tokens(save_llm(tmp_path, architecture).to(default_device))
    tokens, output = run_llm(*GREEDY, device=default_device)
    assert tokens == expected
    assert len(set(tokens)) > NEW_TOKENS // 2
    assert output.out == make_tokenizer().decode(expected).rstrip("\ufffd") + "\n"
    assert re.search(rf"{NEW_TOKENS} tokens, decoded at [\d.]+ tokens/s", output.err)


def test_the_chat_template_is_applied(run_llm, tmp_path):
    template = "Q: {{ messages[0].content }}{% if add_generation_prompt %} A:{% endif %}"
    model = save_llm(tmp_path, chat_template=template)
    assert run_llm(*GREEDY)[0] == greedy_tokens(model, f"Q: {PROMPT} A:")


def test_a_seed_decides_the_text(default_device, run_llm, tmp_path):
    save_llm(tmp_path)
    first, again, other = (run_llm("--seed", seed, device=default_device)[0] for seed in "112")
    assert first == again != other


def test_each_step_draws_afresh(default_device, run_llm, tmp_path):
    save_llm(tmp_path, initializer_range=1e-6)  # Every step has the same, even, distribution.
    tokens, _ = run_llm("--top-k", "0", "--top-p", "1", device=default_device)
    assert len(set(tokens)) > NEW_TOKENS // 2


@pytest.mark.parametrize("quant", QUANTS)
@pytest.mark.parametrize("architecture", ["qwen3", "gpt2"])
def test_text_in_fp8(architecture, quant, default_device, run_llm, tmp_path, accelerated):
    save_llm(tmp_path, architecture)
    tokens, _ = run_llm("--quant", quant, device=default_device)
    assert weight_schemes(*accelerated) == WEIGHT_SCHEMES[quant]
    assert len(set(tokens)) > NEW_TOKENS // 2


def test_any_end_token_stops_the_text(run_llm, tmp_path):
    expected = greedy_tokens(save_llm(tmp_path))
    ends = [expected[-1], expected[5]]
    transformers.GenerationConfig(eos_token_id=ends).save_pretrained(tmp_path)
    assert run_llm(*GREEDY)[0] == expected[: min(map(expected.index, ends)) + 1]


def test_text_stops_at_the_last_position(default_device, run_llm, tmp_path):
    model = save_llm(tmp_path, "gpt2").to(default_device)
    tokens, output = run_llm(*GREEDY, "--max-new-tokens", "1000", device=default_device)
    assert tokens == greedy_tokens(model, count=POSITIONS - len(PROMPT))
    assert f"limit of {POSITIONS} positions" in output.err


def test_characters_that_span_tokens_are_printed_whole(tmp_path, capsys, monkeypatch):
    save_llm(tmp_path)
    text = " naïve 点焊 🔥\n  done"
    tokens = make_tokenizer().encode(f"{text}<|endoftext|>more")
    monkeypatch.setattr(generate, "decode", lambda *args, **kwargs: tokens)
    generate.main([str(tmp_path), "--device", "cpu"])
    assert capsys.readouterr().out == f"{text}\n"


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_step_keeps_nothing_on_the_host(architecture, run_llm, tmp_path, monkeypatch):
    """As a CUDA graph does, a trace freezes Python's state and refuses to read a tensor's value."""

    def trace(step):
        step()
        return make_fx(step)()

    save_llm(tmp_path, architecture)
    expected, _ = run_llm()
    monkeypatch.setattr(generate, "can_capture", lambda model: True)
    monkeypatch.setattr(generate, "capture", trace)
    # The tracer is a function mode, under which a model would otherwise keep PyTorch's attention.
    monkeypatch.setattr(sdpa, "_may_be_intercepted", lambda: False)
    assert run_llm()[0] == expected


@pytest.mark.cuda
@pytest.mark.parametrize("quant", [None, *QUANTS])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_graph_gives_the_eager_tokens(architecture, quant, run_llm, tmp_path, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay

    def counted(graph):
        replays.append(graph)
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counted)
    save_llm(tmp_path, architecture)
    options = ["--quant", quant] if quant else []
    expected, _ = run_llm(*options, "--eager", device="cuda")
    assert not replays
    tokens, output = run_llm(*options, device="cuda")
    assert tokens == expected
    assert replays == replays[:1] * (NEW_TOKENS - 1) != []
    assert "in a CUDA graph" in output.err


def test_rope_that_reads_the_position_runs_eagerly(default_device, run_llm, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = save_llm(tmp_path, rope_parameters=rope).to(default_device)
    tokens, output = run_llm(*GREEDY, device=default_device)
    assert tokens == greedy_tokens(model)
    assert "eagerly" in output.err


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("gpt_neox", [], "accelerate: .*GPTNeoX"),
        ("llama", ["--prompt", ""], "1 to 63 tokens, got 0"),
        ("llama", ["--prompt", "a" * POSITIONS], "1 to 63 tokens, got 64"),
        ("llama", ["--top-p", "2"], "top_p"),
    ],
)
def test_generate_says_what_is_wrong(architecture, options, message, run_llm, tmp_path):
    save_llm(tmp_path, architecture)
    with pytest.raises(SystemExit, match=message):
        run_llm(*options)


def test_a_folder_with_no_model_gets_a_line_and_no_traceback(tmp_path):
    command = [sys.executable, EXAMPLES / "generate.py", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.splitlines()[-1].startswith(f"Cannot generate with {tmp_path}: ")
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("example", [generate, wan_video], ids=["generate", "wan_video"])
def test_a_missing_folder_is_not_taken_for_a_name(example, tmp_path, capsys):
    output = ["--output", str(tmp_path / "a.gif")] if example is wan_video else []
    with pytest.raises(SystemExit, match="2"):
        example.main([str(tmp_path / "missing"), *output])
    assert "there is no folder" in capsys.readouterr().err


def run_wan(folder, *options, device="cpu"):
    """The frames that wan_video.py writes, as `[frames, height, width, 3]`."""
    path = folder / "video.gif"
    common = ["--size", "48x32", "--frames", "5", "--steps", "3", "--output", str(path)]
    wan_video.main([str(folder), *common, "--device", torch.device(device).type, *options])
    with Image.open(path) as video:
        frames = [list(frame.convert("RGB").tobytes()) for frame in ImageSequence.Iterator(video)]
        return torch.tensor(frames).view(-1, video.height, video.width, 3)


@pytest.mark.parametrize(
    ("variant", "quant"), [("1.3B", None), ("5B", "fp8-group"), ("A14B", "fp8-row")]
)
def test_the_video_has_its_frames_and_size(variant, quant, default_device, tmp_path, accelerated):
    save_wan(tmp_path, variant)
    video = run_wan(tmp_path, *(["--quant", quant] if quant else []), device=default_device)
    assert video.shape == (5, 32, 48, 3)
    (pipe,) = accelerated
    for transformer in filter(None, [pipe.transformer, pipe.transformer_2]):
        assert weight_schemes(transformer) == WEIGHT_SCHEMES[quant]


def test_a_seed_decides_the_video(tmp_path):
    save_wan(tmp_path)
    first, again, other = (run_wan(tmp_path, "--seed", seed) for seed in "112")
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.cuda
@pytest.mark.parametrize("options", [[], ["--quant", "fp8-group"]], ids=["bf16", "fp8"])
def test_offloading_leaves_the_video_as_it_is(options, tmp_path):
    save_wan(tmp_path, "A14B")
    expected = run_wan(tmp_path, *options, device="cuda")
    assert torch.equal(run_wan(tmp_path, *options, "--offload", device="cuda"), expected)


@pytest.mark.parametrize(
    ("variant", "size", "frames"),
    [("1.3B", (832, 480), 81), ("5B", (1280, 704), 121), ("A14B", (1280, 720), 81)],
)
def test_each_model_has_its_defaults_and_an_fp32_vae(variant, size, frames, tmp_path):
    save_wan(tmp_path, variant)
    pipe = wan_video.load(wan_video.parse([str(tmp_path), "--output", str(tmp_path / "a.gif")]))
    assert wan_video.settings_of(pipe)[:2] == (size, frames)
    assert pipe.vae.dtype == torch.float32
    assert pipe.transformer.proj_out.weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--output", "video.txt"], "ends in .mp4 or .gif"),
        (["--output", "video.mp4"], "pip install imageio"),
        (["--output", "no/such/folder.gif"], "cannot write"),
        (["--size", "100x100"], "multiples of 16"),
        (["--steps", "0"], "at least 1"),
        (["--offload"], "needs a GPU"),
    ],
)
def test_wan_video_refuses_before_it_loads(options, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(SystemExit, match="2"):
        run_wan(tmp_path, *options)
    assert message in capsys.readouterr().err


def test_wan_video_refuses_other_models(tmp_path):
    with pytest.raises(SystemExit, match=r"Cannot load .*model_index\.json"):
        run_wan(tmp_path)
    save_wan(tmp_path, in_channels=36)
    with pytest.raises(SystemExit, match="expected a text-to-video model"):
        run_wan(tmp_path)
