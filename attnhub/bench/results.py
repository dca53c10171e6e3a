"""What a benchmark found, and its form as JSON."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from attnhub.core.errors import InvalidInput, invalid

FORMAT = 1
STATUSES = ("ok", "refused", "skipped", "wrong", "failed")


@dataclass(frozen=True)
class Result:
    """One backend on one workload. Only an "ok" result has times: `us` is by graph replay if `graph`, else eager."""

    backend: str
    status: str
    detail: str = ""
    score: float | None = None
    us: float | None = None
    eager_us: float | None = None
    graph: bool = False
    way: str = "plain"  # Or as an "engine" calls it, or "invariant".

    @property
    def is_fault(self) -> bool:
        return self.status in ("wrong", "failed")


@dataclass(frozen=True)
class Race:
    """Every backend on one workload. `automatic` is the one that dispatch picks, and `variants` its other calls."""

    name: str
    kind: str
    shape: str
    flop: int
    bytes: int
    floor_us: float
    automatic: str | None
    results: tuple[Result, ...]
    variants: tuple[Result, ...] = ()
    shares: bool = False  # Whether its sequences share a prefix.

    @property
    def times(self) -> dict[str, float]:
        """Microseconds by backend, fastest first, for those that gave the right answer."""
        timed = {result.backend: result.us for result in self.results if result.status == "ok" and result.us}
        return dict(sorted(timed.items(), key=lambda each: each[1]))

    def rates(self, us: float) -> dict[str, float]:
        return {"tflops": self.flop / us / 1e6, "tbps": self.bytes / us / 1e6, "floor_share": self.floor_us / us}


@dataclass(frozen=True)
class Benchmark:
    """One run on one device. `copy_tbps` and `matmul_tflops` are the measured rates behind each floor."""

    device: str
    dtype: str
    versions: dict[str, str]
    copy_tbps: float
    matmul_tflops: float
    workloads: tuple[Race, ...]
    note: str = ""

    @property
    def ok(self) -> bool:
        return not any(result.is_fault for race in self.workloads for result in race.results + race.variants)

    def as_data(self) -> dict[str, Any]:
        data: dict[str, Any] = {"format": FORMAT} | asdict(self)
        for race, entry in zip(self.workloads, data["workloads"], strict=True):
            entry["fastest"] = next(iter(race.times), None)
            for result in entry["results"]:
                result |= race.rates(result["us"]) if result["us"] else dict.fromkeys(race.rates(1))
        return data


def _positive(value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"{value!r} is no positive number")
    return value


def _result(data: dict[str, Any]) -> Result:
    if data["status"] not in STATUSES:
        raise ValueError(f"{data['status']!r} is no status")
    us, eager = (_positive(data[key]) if data["status"] == "ok" else None for key in ("us", "eager_us"))
    return Result(
        backend=str(data["backend"]),
        status=data["status"],
        detail=str(data["detail"]),
        score=data["score"],
        us=us,
        eager_us=eager,
        graph=data["graph"],
        way=str(data.get("way", "plain")),
    )


def _race(data: dict[str, Any]) -> Race:
    name, kind, shape = (str(data[key]) for key in ("name", "kind", "shape"))
    flop, moved, floor = (_positive(data[key]) for key in ("flop", "bytes", "floor_us"))
    return Race(
        name=name,
        kind=kind,
        shape=shape,
        flop=int(flop),
        bytes=int(moved),
        floor_us=floor,
        automatic=data["automatic"],
        results=tuple(map(_result, data["results"])),
        variants=tuple(map(_result, data.get("variants", ()))),
        shares=bool(data.get("shares")),
    )


def load(path: Path) -> Benchmark:
    """Read what `attnhub bench --json` printed."""
    try:
        data = json.loads(path.read_bytes())
        if data["format"] != FORMAT:
            raise invalid(str(path), f"format {data['format']!r}", f"format {FORMAT}; a newer attnhub may read it")
        versions = {name: str(version) for name, version in data["versions"].items()}
        return Benchmark(
            versions=versions,
            copy_tbps=_positive(data["copy_tbps"]),
            matmul_tflops=_positive(data["matmul_tflops"]),
            workloads=tuple(map(_race, data["workloads"])),
            device=str(data["device"]),
            dtype=str(data["dtype"]),
            note=str(data.get("note", "")),
        )
    except InvalidInput:
        raise
    except OSError as error:
        raise InvalidInput(f"{path}: cannot be read: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        why = f"the key {error.args[0]} is missing" if isinstance(error, KeyError) else error
        raise InvalidInput(f"{path}: is not the output of `attnhub bench --json`: {why}") from error
