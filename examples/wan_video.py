"""Makes a video from a prompt with an accelerated Wan 2.1 or 2.2 model in diffusers' format.

The size, frames and steps default to those of the model. Needs the packages diffusers, transformers
and accelerate, and for .mp4 files, imageio and imageio-ffmpeg.
"""

import argparse
import importlib.util
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers import WanPipeline
from diffusers.utils import export_to_gif, export_to_video

import spotweld

QUANT = {"fp8-group": spotweld.FP8_GROUP, "fp8-row": spotweld.FP8_ROW}
WRITERS = {".mp4": export_to_video, ".gif": export_to_gif}
PROMPT = "A robot arm welds a car body in a dim factory, and sparks fall in slow motion."
NEGATIVE_PROMPT = "overexposed, static, blurred, subtitles, low quality, deformed"


class Settings(NamedTuple):
    size: tuple[int, int]
    frames: int = 81
    fps: int = 16
    steps: int = 50
    guidance: float = 5.0
    low_noise_guidance: float | None = None


def settings_of(pipe: Any) -> Settings:
    """Identifies the model by its configuration, since a folder or fine-tune may have any name."""
    if pipe.config.expand_timesteps:  # 5B
        return Settings((1280, 704), frames=121, fps=24)
    if pipe.config.boundary_ratio is not None:  # A14B
        return Settings((1280, 720), steps=40, guidance=4.0, low_noise_guidance=3.0)
    if pipe.transformer.config.num_layers >= 40:  # 14B
        return Settings((1280, 720))
    return Settings((832, 480))  # 1.3B


def size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)
    if not match or int(match[1]) % 16 or int(match[2]) % 16:
        raise argparse.ArgumentTypeError(f"must be WIDTHxHEIGHT in multiples of 16, got {text}")
    return int(match[1]), int(match[2])


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def output(text: str) -> Path:
    """Checks the output path now, so that a bad one does not fail after minutes of generation."""
    path = Path(text)
    if path.suffix not in WRITERS or path.is_dir():
        raise argparse.ArgumentTypeError(f"must be a file that ends in .mp4 or .gif, got {text}")
    encoder = all(map(importlib.util.find_spec, ["imageio", "imageio_ffmpeg"]))
    if path.suffix == ".mp4" and not encoder:
        raise argparse.ArgumentTypeError(".mp4 needs `pip install imageio[ffmpeg]`; .gif does not")
    try:
        with path.open("ab") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
            return path
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot write {text}: {error.strerror}") from error


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="Wan-AI/Wan2.2-TI2V-5B-Diffusers", help="name or folder")
    add("--prompt", default=PROMPT)
    add("--negative-prompt", default=NEGATIVE_PROMPT)
    add("--size", type=size, metavar="WIDTHxHEIGHT")
    add("--frames", type=count, help="one more than a multiple of 4")
    add("--steps", type=count)
    add("--seed", type=int, default=0)
    add("--quant", choices=QUANT, help="run the blocks' linear layers in FP8")
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--offload", action="store_true", help="keep only the running model on the GPU")
    add("--output", type=output, default="wan.mp4", help="an .mp4 or .gif file (wan.mp4)")
    args = parser.parse_args(argv)
    if args.model.startswith(("/", ".")) and not Path(args.model).is_dir():
        parser.error(f"there is no folder {args.model}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch sees none")
    if args.offload and args.device == "cpu":
        parser.error("--offload needs a GPU")
    return args


def load(args: argparse.Namespace) -> Any:
    # The VAE loses visible detail in BF16.
    dtypes = {"vae": torch.float32, "default": torch.bfloat16}
    pipe = WanPipeline.from_pretrained(args.model, dtype=dtypes)
    if pipe.transformer.config.in_channels != pipe.vae.config.z_dim:
        raise ValueError("expected a text-to-video model, got one that also needs an image")
    # Quantizing comes first, so that the BF16 weights never take up the GPU's memory.
    spotweld.accelerate(pipe, quant=QUANT.get(args.quant))
    if not args.offload:
        return pipe.to(args.device)
    pipe.enable_model_cpu_offload()
    pipe.vae.enable_tiling()  # Decoding whole frames can take more memory than denoising.
    return pipe


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    try:
        pipe = load(args)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        sys.exit(f"Cannot load {args.model}: {reason}")

    settings = settings_of(pipe)
    width, height = args.size or settings.size
    start = time.perf_counter()
    (frames,) = pipe(
        prompt=args.prompt,
        negative_prompt=args.negative_prompt,
        width=width,
        height=height,
        num_frames=args.frames or settings.frames,
        num_inference_steps=args.steps or settings.steps,
        guidance_scale=settings.guidance,
        guidance_scale_2=settings.low_noise_guidance,
        generator=torch.Generator().manual_seed(args.seed),
        output_type="pil",
    ).frames
    seconds = time.perf_counter() - start
    WRITERS[args.output.suffix](frames, str(args.output), fps=settings.fps)
    width, height = frames[0].size  # The pipeline rounds to whole patches.
    print(f"{args.output}: {len(frames)} frames of {width} x {height}, made in {seconds:.1f} s")


if __name__ == "__main__":
    main()
