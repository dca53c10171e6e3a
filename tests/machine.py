"""A simulated machine: the CPU passes for other hardware, and packages come and go for the length of a test."""

import importlib
import importlib.machinery
import sys
import types

import pytest

from attnhub.backends import aiter as aiter_backend
from attnhub.core import hardware
from attnhub.dispatch import registry
from tests.backends.emulators import aiter, torch_npu


class Machine:
    def __init__(self, patch, folder):
        self.patch, self.site = patch, folder / "site"
        self.site.mkdir()
        patch.syspath_prepend(self.site)
        patch.setenv("ATTNHUB_HOME", str(folder / "home"))
        patch.setattr(aiter_backend, "_softcaps", {})
        patch.setattr(registry, "_registered", registry.backends())
        patch.setattr(registry, "_broken", {})

    def become(self, arch):
        """Make the CPU the only device, and have it detected as `arch`."""
        found = hardware.Hardware(hardware.target(arch).platform, arch, f"simulated {arch}")
        self.patch.setattr(hardware, "detect", lambda device: found)
        self.patch.setattr(hardware, "devices", lambda: [hardware.resolve("cpu")])
        forget()
        return self

    def install(self, distribution, version, module, content, entry_points=""):
        """Add a distribution. `content` is the module's source, or an object whose attributes it gets."""
        info = self.site / f"{distribution.replace('-', '_')}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\n")
        (info / "entry_points.txt").write_text(entry_points and f"[attnhub.backends]\n{entry_points}\n")
        made = types.ModuleType(module)
        self.patch.setitem(sys.modules, module, made)  # Undoing this also removes a module imported from source.
        if isinstance(content, str):
            del sys.modules[module]
            (self.site / f"{module}.py").write_text(content)
        else:
            made.__spec__ = importlib.machinery.ModuleSpec(module, None)
            vars(made).update({name: getattr(content, name) for name in dir(content) if not name.startswith("_")})
        importlib.invalidate_caches()
        importlib.metadata.MetadataPathFinder().invalidate_caches()
        if entry_points:
            registry._discover.cache_clear()
        forget()
        return made

    def with_aiter(self, arch="gfx942", softcap="tanh"):
        return self.become(arch).install("amd-aiter", aiter.VERSION, "aiter", aiter.Aiter(arch, softcap))

    def with_torch_npu(self, arch="ascend910b", cann="9.0.0"):
        return self.become(arch).install("torch-npu", torch_npu.VERSION, "torch_npu", torch_npu.TorchNpu(cann))

    def with_flash_attn_npu(self, emulator):
        self.with_torch_npu()
        return self.install("flash-attn-npu", emulator.VERSION, emulator.MODULE, emulator())

    def spy(self, module, function):
        """Record the `(args, keywords)` of each call of a library's function."""
        calls, real = [], getattr(module, function)

        def record(*args, **keywords):
            calls.append((args, keywords))
            return real(*args, **keywords)

        self.patch.setattr(module, function, record)
        return calls


def forget():
    registry.probe.cache_clear()
    registry.changed()


def simulate(folder):
    """The body of the `machine` fixture."""
    with pytest.MonkeyPatch.context() as patch:
        yield Machine(patch, folder)
    forget()
