"""What a device is: detected for one that is present, or described for one that is not."""

import contextlib
import functools
import importlib
import importlib.util
import platform
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

from attnhub.core.errors import invalid

T = TypeVar("T")

PLATFORMS = ("cuda", "rocm", "ascend", "cpu", "other")
DeviceLike = torch.device | str | int | None


@dataclass(frozen=True)
class Hardware:
    """`arch` reads like `sm90`, `gfx942`, `ascend910b` or `cpu`; on other platforms it is torch's device type."""

    platform: str
    arch: str
    name: str
    present: bool = True

    @property
    def sm(self) -> int:
        """The compute capability as in `sm90`, or 0 for anything but an NVIDIA GPU."""
        return int(self.arch[2:]) if self.platform == "cuda" else 0

    @property
    def has_graphs(self) -> bool:
        """Whether work here can be captured and replayed, so that a graph plan needs a backend that is fit for it."""
        return self.platform in ("cuda", "rocm", "ascend")


def target(arch: str) -> Hardware:
    """Describe hardware by its architecture's name alone."""
    name = arch.lower().replace("_", "")
    patterns = {"cuda": r"sm\d{2,3}", "rocm": r"gfx[0-9a-f]{3,4}", "ascend": r"ascend\d{3}[a-z]?", "cpu": "cpu"}
    for kind, pattern in patterns.items():
        if re.fullmatch(pattern, name):
            return Hardware(kind, name, name, present=False)
    raise invalid("target", repr(arch), "an architecture such as sm80, sm100, gfx942, ascend910b or cpu")


@functools.cache
def detect(device: torch.device) -> Hardware:
    """Describe a device that `resolve` returned or that a tensor lives on."""
    if device.type == "cpu":
        return Hardware("cpu", "cpu", platform.machine() or "cpu")
    if device.type == "cuda":
        found = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return Hardware("rocm", found.gcnArchName.split(":")[0], found.name)
        return Hardware("cuda", f"sm{found.major}{found.minor}", found.name)
    if device.type == "npu":
        name = torch.get_device_module("npu").get_device_name(device.index)
        return Hardware("ascend", _ascend_family(name.lower()), name)
    return Hardware("other", device.type, device.type)


def _ascend_family(name: str) -> str:
    """Ascend910B3 (A2) and Ascend910_9391 (A3) run the same operators. A bare Ascend910B is the first generation."""
    if name.startswith("ascend910_95"):  # The 950's earlier name.
        return "ascend950"
    if name.startswith("ascend910"):
        return "ascend910b" if re.match(r"ascend910(b\d|_9|c)", name) else "ascend910"
    match = re.match(r"ascend\d{3}([a-z](?=\d))?", name)
    return match.group() if match else name


@functools.cache
def _load_ascend() -> None:
    """Make torch know the `npu` device type, if torch_npu is installed and loads."""
    if not hasattr(torch, "npu") and importlib.util.find_spec("torch_npu"):
        try:
            importlib.import_module("torch_npu")
        except Exception:  # The `npu` backend's probe reports the cause.
            return


def devices() -> list[torch.device]:
    """Every accelerator on this machine, then the CPU."""
    _load_ascend()
    found = torch.accelerator.current_accelerator(check_available=True)
    accelerators = [torch.device(found.type, i) for i in range(torch.accelerator.device_count())] if found else []
    return [*accelerators, torch.device("cpu")]


def resolve(device: DeviceLike) -> torch.device:
    """The device as its tensors report it, index included. None is the current accelerator, or else the CPU."""
    if device is None:
        device = devices()[0].type
    elif isinstance(device, str) and device.startswith("npu"):
        _load_ascend()
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError, ValueError) as error:
        raise invalid("device", repr(device), "a torch device such as 'cpu' or 'cuda:0'") from error
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    present = devices()
    if device.index is None and present[0].type == device.type:
        device = torch.device(device.type, torch.accelerator.current_device_index())
    if device not in present:
        raise invalid("device", device, f"one on this machine: {', '.join(map(str, present))}")
    return device


_ALREADY_CURRENT = contextlib.nullcontext()
_device_count = functools.cache(torch.accelerator.device_count)


def on_device(device: torch.device) -> contextlib.AbstractContextManager:
    """Make `device` current, at no cost where it already is."""
    if device.index is None or _device_count() == 1 or device.index == torch.accelerator.current_device_index():
        return _ALREADY_CURRENT
    return torch.accelerator.device_index(device.index)


def pinned_to(device: torch.device, function: Callable[..., T]) -> Callable[..., T]:
    """`function`, run with `device` current. It is returned as it is on a machine with one such device."""
    if device.index is None or _device_count() == 1:
        return function

    def there(*args: object) -> T:
        with on_device(device):
            return function(*args)

    vars(there).update(getattr(function, "__dict__", ()))
    return there


@functools.cache
def type_of(device: torch.device) -> str:
    """torch builds this string anew at each reading, which shows on the hot path."""
    return device.type


def _public_cuda_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


# torch's private call takes a tenth of the time of the public one.
raw_cuda_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_cuda_stream)


def current_stream(device: torch.device) -> int:
    """An identifier of the stream that work on `device` goes to; 0 for the default one."""
    kind = type_of(device)
    if kind == "cuda":
        return raw_cuda_stream(device.index)
    return 0 if kind in ("cpu", "meta") else torch.accelerator.current_stream(device).stream_id


def stream_reader(device: torch.device) -> Callable[[], int]:
    """`current_stream` for one device. On CUDA it is one C call, with no Python frame."""
    if type_of(device) == "cuda":
        return functools.partial(raw_cuda_stream, device.index)
    return lambda: current_stream(device)


def capturing(device: torch.device) -> bool:
    """Whether work on `device` is being recorded into a graph instead of run."""
    kind = type_of(device)
    if kind == "cuda":  # The default stream cannot be captured, and that is the cheaper question.
        return raw_cuda_stream(device.index) != 0 and torch.cuda.is_current_stream_capturing()
    return kind == "npu" and torch.get_device_module("npu").is_current_stream_capturing()
