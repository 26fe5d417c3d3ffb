"""Runs a conformance bundle on an sm_90 GPU: record.py BUNDLE RECORDING. It needs only the driver."""

import ctypes
import multiprocessing
import sys
from pathlib import Path

THREADS, BLOCK = 2048, 64
BUFFER_BYTES = 1 << 20


def read_entries(path: Path) -> dict[str, bytes]:
    data, at, entries = path.read_bytes(), 0, {}
    while at < len(data):
        end = data.index(b"\n", at)
        size = int.from_bytes(data[end + 1 : end + 5], "little")
        entries[data[at:end].decode()] = data[end + 5 : end + 5 + size]
        at = end + 5 + size
    return entries


class Gpu:
    def __init__(self, bundle: Path) -> None:
        self.entries = read_entries(bundle)
        self.driver = ctypes.CDLL("libcuda.so.1")
        context, self.module = ctypes.c_void_p(), ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        self.call("cuModuleLoadData", ctypes.byref(self.module), self.entries["cubin"])
        self.buffers = [ctypes.c_uint64() for _ in range(3)]
        for buffer in self.buffers:
            self.call("cuMemAlloc_v2", ctypes.byref(buffer), ctypes.c_size_t(BUFFER_BYTES))

    def call(self, name: str, *arguments: object) -> None:
        if code := getattr(self.driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with {code}")

    def run(self, form: str) -> bytes:
        """The form's results; or the error code, if it faults or should."""
        kernel, operands, size = self.entries[form].decode().split()
        function, values = ctypes.c_void_p(), self.entries[operands]
        self.call("cuModuleGetFunction", ctypes.byref(function), self.module, kernel.encode())
        self.call("cuMemcpyHtoD_v2", self.buffers[0], values, ctypes.c_size_t(len(values)))
        parameters = (ctypes.c_void_p * 3)(*map(ctypes.addressof, self.buffers))
        self.call("cuLaunchKernel", function, THREADS // BLOCK, 1, 1, BLOCK, 1, 1, 0, None, parameters, None)
        code: int = self.driver.cuCtxSynchronize()
        if code or size == "0":
            return code.to_bytes(4, "little")
        results = ctypes.create_string_buffer(int(size))
        self.call("cuMemcpyDtoH_v2", results, self.buffers[1], ctypes.c_size_t(int(size)))
        return results.raw


def run_until_error(bundle: Path, forms: list[str]) -> list[bytes]:
    gpu, results = Gpu(bundle), []
    for form in forms:
        results.append(gpu.run(form))
        if len(results[-1]) == 4 and any(results[-1]):
            break
    return results


def main(bundle: Path, recording: Path) -> None:
    forms = [name for name in read_entries(bundle) if name.startswith("form ")]
    # A fault spoils its process, so the forms after it get a new one.
    with recording.open("wb") as file, multiprocessing.Pool(1, maxtasksperchild=1) as pool:
        while forms:
            for results in pool.apply_async(run_until_error, (bundle, forms)).get(timeout=15):
                name = forms.pop(0).removeprefix("form ")
                file.write(name.encode() + b"\n" + len(results).to_bytes(4, "little") + results)
            file.flush()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
