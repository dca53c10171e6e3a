"""A wheel and a git URL, each installed into a new environment and used from outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None):
    dropped = ("PYTHONPATH", "TRITON_INTERPRET")
    env = {name: value for name, value in os.environ.items() if name not in dropped and not name.startswith("GIT_")}
    env["PIP_DISABLE_PIP_VERSION_CHECK"] = "1"
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's package, committed afresh, so that what is tested does not depend on the last commit."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "attnhub", folder / "attnhub")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ("-c", "user.name=attnhub", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*author, "commit", "--no-verify", "-m", "Package")):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, repository)
    return next(folder.glob("attnhub-*-py3-none-any.whl"))


def environment(folder, without):
    """A virtual environment that borrows this one's packages, but for those whose names match `without`."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/python*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not re.search(without, entry.name):
            (packages / entry.name).symlink_to(entry)
    return folder / "bin", packages


def install(scripts, *arguments):
    """The names of what pip installs."""
    report = run(scripts / "python", "-m", "pip", "install", "--quiet", "--report", "-", *arguments)
    return [each["metadata"]["name"] for each in json.loads(report)["install"]]


def files_of(folder):
    """The bytes of each file of the package in `folder`."""
    paths = [path for path in (folder / "attnhub").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert shipped == set(files_of(ROOT))
    assert "attnhub/py.typed" in shipped


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_verifies_itself_and_runs_the_readme(source, wheel, repository, tmp_path):
    scripts, packages = environment(tmp_path / "env", without="attnhub|^transformers|^matplotlib|^_?pytest")
    assert install(scripts, wheel if source == "wheel" else f"git+{repository.as_uri()}") == ["attnhub"]
    snippet = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL).group(1)
    where = "\nimport attnhub, torch; print(attnhub.__file__); print(torch.__version__)"
    printed = run(scripts / "python", "-c", snippet + where, cwd=tmp_path).splitlines()
    assert printed[-2:] == [str(packages / "attnhub/__init__.py"), torch.__version__]
    assert files_of(packages) == files_of(repository)
    # The two installs hold the same files, so one of them runs every backend.
    backends = () if source == "wheel" else ("--backend", "torch")
    report = json.loads(run(scripts / "attnhub", "verify", *backends, "--device", "cpu", "--json", cwd=tmp_path))
    assert report["ok"] and {each["name"]: each["passed"] for each in report["backends"]}["torch"]


@pytest.mark.parametrize("version", ["2.11.0+cu130", "2.11.0a0+git1234567", "2.12.0.dev20260301+rocm7.2"])
def test_installing_keeps_a_supported_torch(version, wheel, tmp_path):
    scripts, packages = environment(tmp_path / "env", without="attnhub|^torch")
    (info := packages / f"torch-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")
    assert install(scripts, "--dry-run", "--no-index", wheel) == ["attnhub"]
