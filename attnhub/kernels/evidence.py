"""Where a kernel has been run. Another GPU or another Triton release makes other machine code, which nobody has run."""

from typing import NamedTuple

from attnhub.kernels import compat


class Evidence(NamedTuple):
    """They have been checked against the oracle on this architecture, under each of these Triton releases."""

    arch: str
    releases: tuple[str, ...]

    def covers(self, arch: str) -> bool:
        return arch == self.arch and compat.RELEASE in self.releases

    def __str__(self) -> str:
        return f"{self.arch} with Triton {', '.join(self.releases)}"


H100 = Evidence(arch="sm90", releases=("3.6", "3.8", "3.9"))
