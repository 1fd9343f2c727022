"""Installs Spotweld in each way that a user might, and tries it with each TVM FFI.

Every install goes into a new environment outside the checkout. PyTorch takes gigabytes, so it is
installed once for each version, and the new environments see it through a .pth file.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]

# All that the wheel's native code may link. PyTorch and CUDA's libraries are not among them.
ALLOWED_LIBRARY = re.compile(r"lib(tvm_ffi|gomp|omp|stdc\+\+|gcc_s|c|m|dl|rt|pthread)\.so|ld-linux")


class CheckError(Exception):
    """A step failed. The message says which, with what it printed."""


class Stack(NamedTuple):
    """An interpreter and a version of PyTorch, which may be "newest"."""

    python: str
    torch: str


def run(
    *command: str | Path, cwd: Path | None = None, env: Mapping[str, str] = os.environ
) -> subprocess.CompletedProcess[str]:
    # PYTHONPATH could lend the checkout's files to an install that lacks them.
    env = {name: value for name, value in env.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    if result.returncode:
        raise CheckError(f"{shlex.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result


def oldest(package: str) -> str:
    """The lowest version that pyproject.toml allows."""
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return next(found[1] for need in needs if (found := re.match(rf"{package}>=([\d.]+)", need)))


def parse_stack(text: str) -> Stack:
    python, _, torch = text.rpartition(":")
    if not python or not re.fullmatch(r"\d+(\.\d+)+|oldest|newest", torch):
        raise argparse.ArgumentTypeError(f"expected a pair such as python3.12:2.10, got {text!r}")
    try:
        found = run(python, "-c", "import ensurepip, sys; print(sys.executable)")
    except (OSError, CheckError):
        raise argparse.ArgumentTypeError(
            f"{python} is missing, or has no venv module. Put it on PATH, or give its path, as in "
            f"`make check-install STACKS='/path/to/python:{torch}'`"
        ) from None
    return Stack(found.stdout.strip(), oldest("torch") if torch == "oldest" else torch)


def operator_example() -> str:
    """The README's sample of the operators. The others need transformers or diffusers."""
    pattern = r"^```python\n(import torch, spotweld\n.*?)^```"
    block = re.search(pattern, (ROOT / "README.md").read_text(), re.M | re.S)
    if not block:
        raise CheckError("README.md has no Python example that needs only PyTorch")
    return block[1]


def check_wheel(wheel: Path) -> None:
    if "-manylinux_" not in wheel.name:
        raise CheckError(f"{wheel} is not a manylinux wheel")
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
        files = [archive.extract(name, folder) for name in archive.namelist() if ".so" in name]
        if len(files) != 1:
            raise CheckError(f"{wheel} must hold one native library, got {len(files)}")
        dynamic = run("readelf", "--dynamic", *files).stdout
    needed = re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic)
    if unexpected := [name for name in needed if not ALLOWED_LIBRARY.match(name)]:
        raise CheckError(f"{wheel} links {', '.join(unexpected)}")
    print(f"{wheel.name} links only {', '.join(needed)}")


def site_packages(python: Path) -> Path:
    return Path(run(python, "-c", "import site; print(site.getsitepackages()[0])").stdout.strip())


def install_torch(stack: Stack, folder: Path) -> Path:
    """Returns the folder from which PyTorch can be imported."""
    tag = run(stack.python, "-c", "import sys; print(sys.implementation.cache_tag)").stdout.strip()
    home = folder / f"{tag}-torch-{stack.torch}"
    print(f"Installing PyTorch ({stack.torch}) for {stack.python}")
    run(stack.python, "-m", "venv", home)
    wanted = "torch" if stack.torch == "newest" else f"torch=={stack.torch}.*"
    run(home / "bin/pip", "install", "--no-compile", "--upgrade", wanted)
    return site_packages(home / "bin/python")


def without_nvcc(folder: Path) -> dict[str, str]:
    """Environment variables under which a build looks for nvcc, and finds none."""
    path = os.get_exec_path()
    # CMake also looks in the system's folders, and cmake/Cuda.cmake in the toolkit's.
    searched = [*path, "/usr/local/cuda/bin", "/usr/local/bin", "/usr/bin", "/bin"]
    hidden = [entry for entry in dict.fromkeys(searched) if Path(entry, "nvcc").exists()]
    # Such a folder may hold the C++ compiler too, so its other programs stay within reach.
    for program in (program for entry in hidden for program in Path(entry).iterdir()):
        if program.name != "nvcc" and not (folder / program.name).is_symlink():
            (folder / program.name).symlink_to(program)
    ignore = shlex.quote(f"-DCMAKE_IGNORE_PATH={';'.join(hidden)}")
    settings = ("CUDACXX", "CUDA_HOME", "SPOTWELD_CUDA")
    return {name: value for name, value in os.environ.items() if name not in settings} | {
        "PATH": os.pathsep.join(str(folder) if entry in hidden else entry for entry in path),
        "CMAKE_ARGS": f"{os.environ.get('CMAKE_ARGS', '')} {ignore}",
        "CUDA_VISIBLE_DEVICES": "",  # The example would use a GPU, which this build refuses.
    }


def version_of(package: str, python: Path) -> str:
    program = f"from importlib.metadata import version; print(version({package!r}))"
    return run(python, "-c", program).stdout.strip()


def try_out(home: Path, env: Mapping[str, str]) -> dict[str, str]:
    """Runs the example and the smoke test in an environment. Returns what `spotweld info` says."""
    python = home / "bin/python"
    if warnings := run(python, "-c", operator_example(), cwd=home, env=env).stderr:
        raise CheckError(f"The example ran, but warned:\n{warnings}")
    run(python, ROOT / "scripts/smoke_test.py", cwd=home, env=env)
    lines = run(home / "bin/spotweld", "info", cwd=home, env=env).stdout.splitlines()
    info = {key: value.strip() for key, _, value in (line.partition(" ") for line in lines)}
    ffi = version_of("apache-tvm-ffi", python)
    print(f"  ok: Python {info['python']}, PyTorch {info['torch']}, TVM FFI {ffi}, {info['build']}")
    return info


def check(
    title: str, source: str, stack: Stack, torch: Path, env: Mapping[str, str] = os.environ
) -> dict[str, str]:
    """Installs `source`, and tries it with the newest TVM FFI and then with the oldest."""
    print(f"Installing {title}")
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        python = home / "bin/python"
        run(stack.python, "-m", "venv", home)
        (site_packages(python) / "torch.pth").write_text(f"{torch}\n")
        before = version_of("torch", python)
        run(python, "-m", "pip", "install", source, cwd=home, env=env)
        if (after := version_of("torch", python)) != before:
            raise CheckError(f"The install replaced PyTorch {before} with {after}")
        try_out(home, env)
        run(python, "-m", "pip", "install", f"apache-tvm-ffi=={oldest('apache-tvm-ffi')}")
        return try_out(home, env)


def check_all(wheel: Path, stacks: Sequence[Stack], torch_folder: Path) -> None:
    check_wheel(wheel)
    for stack in stacks:
        torch = install_torch(stack, torch_folder)
        check("the wheel", str(wheel), stack, torch)

    repository = f"git+{ROOT.as_uri()}"
    check(repository, repository, stack, torch)
    with tempfile.TemporaryDirectory() as programs:
        info = check(
            "the same with no nvcc", repository, stack, torch, without_nvcc(Path(programs))
        )
    if "CPU-only" not in info["build"]:
        raise CheckError("The build found an nvcc that was meant to be hidden")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "stacks",
        nargs="+",
        type=parse_stack,
        metavar="PYTHON:TORCH",
        help="the wheel is tried on each, and the source builds on the last",
    )
    parser.add_argument("--wheel", type=Path, help="without one, only the tools are looked for")
    parser.add_argument(
        "--keep-torch", metavar="FOLDER", help="keep PyTorch there for the next run"
    )
    arguments = parser.parse_args()
    if missing := [tool for tool in ("git", "readelf") if not shutil.which(tool)]:
        parser.error(f"{' and '.join(missing)} must be on PATH")
    if not arguments.wheel:
        return
    if not zipfile.is_zipfile(arguments.wheel):
        parser.error(f"{arguments.wheel} is not a wheel")

    kept = arguments.keep_torch
    try:
        with nullcontext(kept) if kept else tempfile.TemporaryDirectory() as folder:
            check_all(arguments.wheel.resolve(), arguments.stacks, Path(folder).resolve())
    except CheckError as error:
        sys.exit(str(error))
    print("Every install works.")


if __name__ == "__main__":
    main()
