"""The package as a user installs and imports it."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import creche

ROOT = Path(__file__).parents[2]
SHIPPED = {".py", ".css", ".html", ".js"}


def test_the_export_list_is_all_that_is_public():
    public = {
        name
        for name in dir(creche)
        if not name.startswith("_") and not isinstance(getattr(creche, name), type(sys))
    }
    assert public == set(creche.__all__)


def test_every_error_is_a_creche_error():
    errors = [
        value
        for value in (getattr(creche, name) for name in creche.__all__)
        if isinstance(value, type) and issubclass(value, BaseException)
    ]
    assert creche.StorageError in errors
    assert all(issubclass(error, creche.CrecheError) for error in errors)


def test_a_wheel_holds_every_file_and_runs_a_command_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    junk = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "tests")
    shutil.copytree(ROOT, source, symlinks=True, ignore=junk)
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    [wheel] = tmp_path.glob(f"creche-{creche.__version__}-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)

    def files(package):
        folders = os.walk(package, followlinks=True)
        found = (Path(folder, name) for folder, _, names in folders for name in names)
        return {path.relative_to(package) for path in found if path.suffix in SHIPPED}

    assert files(site / "creche") == files(ROOT / "creche")
    assert (site / "creche" / "py.typed").exists()
    command = [sys.executable, "-m", "creche", "run", "--state-dir", tmp_path / "state"]
    ran = subprocess.run([*command, "--", "echo", "hi"], cwd=site, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (0, "hi\n")
