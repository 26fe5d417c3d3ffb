#!/usr/bin/env python3
"""Builds the programs of the `toolkit-*` checks, each with the compiler and runtime of one CUDA toolkit.

It fetches those with pip, and needs gcc and nvcc's fatbinary, but no GPU.
"""

import argparse
import ctypes
import subprocess
import sys
from pathlib import Path

WHEELS = {
    "11.8": [
        "nvidia-cuda-runtime-cu11==11.8.89",
        "nvidia-cuda-nvrtc-cu11==11.8.89",
        "nvidia-cuda-nvcc-cu11==11.8.89",
        "nvidia-cufft-cu11==10.9.0.58",
        "nvidia-cublas-cu11==11.11.3.6",
    ],
    "12.2": [
        "nvidia-cuda-runtime-cu12==12.2.140",
        "nvidia-cuda-nvrtc-cu12==12.2.140",
        "nvidia-cuda-nvcc-cu12==12.2.140",
    ],
    "13.0": ["nvidia-cuda-runtime==13.0.96", "nvidia-cuda-nvrtc==13.0.88", "nvidia-cuda-nvcc==13.0.88"],
    "13.5": ["nvidia-cuda-runtime==13.5.76", "nvidia-cuda-nvrtc==13.5.79", "nvidia-cuda-nvcc==13.5.79.post1"],
}
# The options of NVRTC, and of ptxas.
BUILDS = {"debug": ("-G", "-g"), "optimised": ("-lineinfo", "-lineinfo")}
KERNELS = "toolkit_kernels.cu"


def find(wheels: Path, pattern: str) -> Path:
    return min(wheels.glob(f"nvidia/*/*/{pattern}"))


def compile_to_ptx(wheels: Path, source: Path, options: list[str]) -> bytes:
    # NVRTC loads this by name.
    ctypes.CDLL(str(find(wheels, "libnvrtc-builtins.so.*")))
    nvrtc = ctypes.CDLL(str(find(wheels, "libnvrtc.so.*")))
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
    words = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    part = "ProgramLog" if nvrtc.nvrtcCompileProgram(program, len(options), words) else "PTX"
    getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{part}")(program, text)
    if part != "PTX":
        raise ValueError(text.value.decode())
    return text.value


def build(version: str, arch: str, sources: Path, folder: Path) -> None:
    """Leaves the programs, their fatbins and links to their libraries in `folder`."""

    def run(*command: str | Path) -> None:
        subprocess.run(command, cwd=folder, check=True, timeout=1800)

    def link(name: str, source: str, libraries: list[str], *flags: str) -> None:
        found = [find(wheels, f"lib{library}.so.*") for library in libraries]
        for library in found:
            (folder / library.name).unlink(missing_ok=True)
            (folder / library.name).symlink_to(library.relative_to(folder))
        names = [library.name for library in found]
        run("gcc", sources / source, *flags, "-Wl,--no-as-needed,-rpath,$ORIGIN", *names, "-o", name)

    wheels = folder / "wheels"
    folder.mkdir(parents=True, exist_ok=True)
    if not wheels.exists():
        run(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", wheels, *WHEELS[version])
    for name, (for_nvrtc, for_ptxas) in BUILDS.items():
        ptx = compile_to_ptx(wheels, sources / KERNELS, [for_nvrtc, f"-arch=compute_{arch[3:]}"])
        (folder / f"{name}.ptx").write_bytes(ptx)
        run(find(wheels, "ptxas"), for_ptxas, f"-arch={arch}", f"{name}.ptx", "-o", f"{name}.cubin")
        run("fatbinary", f"--create={name}.fatbin", f"--image3=kind=elf,sm={arch[3:]},file={name}.cubin")
    link("host", "toolkit_host.c", ["cudart"])
    if version == "11.8":
        link("cufft", "toolkit_libraries.c", ["cudart", "cufft"])
        link("cublas", "toolkit_libraries.c", ["cudart", "cublas", "cublasLt"], "-DBLAS")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets a folder for each version")
    parser.add_argument("--arch", required=True, help="the GPU's, such as sm_80")
    parser.add_argument("--version", choices=WHEELS, action="append", help="the default is all")
    parser.add_argument("--sources", type=Path, default=Path(__file__).resolve().parents[1] / "programs")
    given = parser.parse_args()
    for chosen in given.version or WHEELS:
        build(chosen, given.arch, given.sources.resolve(), given.folder.resolve() / chosen)
