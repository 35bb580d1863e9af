"""Stands in for the CUDA driver, and for the calls of `torch.cuda` that vLLM makes."""

import ctypes
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch

# A tensor that is made on this device, and not on plain "cpu", counts as on the card.
DEVICE = torch.device("cpu", 0)
CARDS = 8
PROPERTIES = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    total_memory=81559 << 20,
    multi_processor_count=132,
    shared_memory_per_block_optin=232448,
    is_integrated=False,
    uuid="simulated",
)
# The wheel's compiled modules link against these.
_DRIVER_CALLS = """
    cuCtxGetCurrent cuCtxSetCurrent cuDeviceGetAttribute cuDevicePrimaryCtxRetain cuDriverGetVersion cuGetErrorString
    cuGetProcAddress_v2 cuInit cuMemAddressFree cuMemAddressReserve cuMemCreate cuMemGetAllocationGranularity cuMemMap
    cuMemRelease cuMemSetAccess cuMemUnmap cuPointerGetAttribute cuTensorMapEncodeTiled
"""
_NO_DEVICE = 100


def write_driver(folder):
    """Returns a new `libcuda.so.1` whose every call fails."""
    source = "\n".join(f"int {name}() {{ return {_NO_DEVICE}; }}" for name in _DRIVER_CALLS.split())
    library = Path(folder) / "libcuda.so.1"
    command = ["gcc", "-x", "c", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, "-"]
    subprocess.run(command, input=source, text=True, check=True, timeout=60)
    return library


def load_driver():
    """With a driver loaded, the wheel can be imported and its operators declared."""
    with tempfile.TemporaryDirectory() as folder:
        ctypes.CDLL(write_driver(folder))


def describe_card():
    """Answers what vLLM asks about the card, in any process. `torch.cuda.is_available()` stays false."""
    _answer(torch.cuda, "get_device_properties", PROPERTIES)
    _answer(torch.cuda, "get_device_capability", (PROPERTIES.major, PROPERTIES.minor))
    _answer(torch.cuda, "get_device_name", PROPERTIES.name)
    _answer(torch.cuda, "current_device", 0)
    _answer(torch.accelerator, "current_device_index", 0)


def run_on_host():
    """Makes streams, events and the memory's accounts do nothing. Only a worker's process calls this."""
    from vllm.utils import torch_utils

    _answer(torch_utils, "prev_set_stream", None)  # vLLM wraps `torch.cuda.set_stream`, to remember the stream.
    for module in (torch.cuda, torch.accelerator):
        _answer(module, "synchronize empty_cache reset_peak_memory_stats", None)
        _answer(module, "memory_allocated max_memory_allocated memory_reserved", 0)
        _answer(module, "memory_stats", {})
        _answer(module, "current_stream", _Finished())
    _answer(torch.accelerator, "set_device_index set_stream", None)
    _answer(torch.accelerator, "device_count", CARDS)
    _answer(torch.accelerator, "get_memory_info", (PROPERTIES.total_memory, PROPERTIES.total_memory))
    _answer(torch.accelerator, "device_index", _Finished())
    _answer(torch.cuda, "set_device check_error", None)
    _answer(torch.cuda, "_exchange_device _maybe_exchange_device", 0)
    _answer(torch.cuda, "is_current_stream_capturing", False)
    _answer(torch.cuda, "stream", _Finished())
    _answer(torch.cuda, "cudart", _PageLocks())
    _answer(torch.Tensor, "record_stream", None)
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.Event = _Finished
    torch.Stream = _Finished
    torch.cuda.Event = _Finished
    torch.cuda.Stream = _Finished
    torch.cuda.device = _Finished


def _answer(owner, names, value):
    for name in names.split():
        setattr(owner, name, lambda *_, **__: value)


class _Finished:
    """A stream, an event or a device's context. Work on the host is over by the time anything waits for it."""

    cuda_stream = 0
    device = DEVICE

    def __init__(self, *_, **__):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def query(self):
        return True

    def wait(self, *_):
        pass

    record = record_event = synchronize = wait_event = wait_stream = wait


class _PageLocks:
    """The CUDA runtime's page-locking, which always succeeds."""

    def cudaHostRegister(self, address, size, flags):
        return 0

    def cudaHostUnregister(self, address):
        return 0
