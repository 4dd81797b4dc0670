"""Installs the package as users do, each time in a new environment outside the checkout, and runs an example there."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

from capi import ROOT


def run_command(*command, **keywords):
    process = subprocess.run(command, capture_output=True, text=True, **keywords)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Gives Cargo a copy of the compiled dependencies and disables nystep's optimization, which saves minutes.

    In the checkout's own target directory, the build would replace the library that the other tests load.
    """
    target = tmp_path_factory.mktemp("target")
    shutil.copytree(ROOT / "target/release/build", target / "release/build", ignore=shutil.ignore_patterns("*nystep*"))
    inherited = {name: value for name, value in os.environ.items() if name not in ("NYSTEP_LIBRARY", "PYTHONPATH")}
    arguments = "--config profile.release.package.nystep.opt-level=0"
    yield inherited | {"CARGO_TARGET_DIR": str(target), "MATURIN_PEP517_ARGS": arguments}
    shutil.rmtree(target)


def install_and_train(source, directory, environment):
    venv.create(directory / "env")
    python = directory / "env/bin/python"
    run_command(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", source, cwd=ROOT, env=environment
    )
    library = run_command(
        python, "-c", "import nystep._library as l; print(l.LIBRARY.resolve())", cwd=directory, env=environment
    )
    assert library.startswith(str(directory.resolve()))
    (package,), sources = directory.glob("env/lib/*/site-packages/nystep"), ROOT / "bindings/python/nystep"
    assert all((package / path.relative_to(sources)).is_file() for path in sources.rglob("*.py"))
    assert (package / "py.typed").is_file() and list(package.rglob("*.so")) == [package / "_native/lib_native.so"]
    output = run_command(
        python, shutil.copy(ROOT / "examples/python/numpy_regression.py", directory), cwd=directory, env=environment
    )
    assert float(output.split("step 399: mean squared error")[1].split()[0]) < 1e-3


def test_install_from_the_root_of_the_checkout(environment, tmp_path):
    install_and_train(".", tmp_path, environment)


def test_install_from_git(environment, tmp_path):
    """The repository is a commit of the working tree, so that changes are tested before they are committed."""
    repository = tmp_path / "repository"
    run_command("git", "init", repository)
    git = [
        "git",
        "--git-dir",
        repository / ".git",
        "--work-tree",
        ROOT,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test",
    ]
    run_command(*git, "add", "--all", cwd=ROOT)
    run_command(*git, "commit", "--no-gpg-sign", "--message", "Copy the working tree", cwd=ROOT)
    install_and_train(f"git+file://{repository}", tmp_path, environment)
