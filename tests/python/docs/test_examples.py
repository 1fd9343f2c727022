"""wan_video.py, run on tiny random models that are saved here, with no network."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageSequence

import spotweld
from saved_models import save_wan

EXAMPLES = Path(__file__).parents[3] / "examples"


def import_example(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


wan_video = import_example("wan_video")

WEIGHT_SCHEMES = {None: set(), "fp8-group": {spotweld.FP8_BLOCK}, "fp8-row": {spotweld.FP8_ROW}}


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


def test_a_missing_folder_is_not_taken_for_a_name(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        wan_video.main([str(tmp_path / "missing"), "--output", str(tmp_path / "a.gif")])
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
