"""Each package that scripts/package wrote to dist trains a model outside the checkout, with no cargo on PATH."""

import os
import shutil
import sys
import tarfile
import venv

from release_support import ROOT, create_user_environment, run_command, run_julia_example

DIST = ROOT / "dist"


def test_the_archive(tmp_path):
    (archive,) = DIST.glob("nystep-[0-9]*-*.tar.gz")
    with tarfile.open(archive) as contents:
        contents.extractall(tmp_path / "unpacked", filter="data")
    (prefix,) = (tmp_path / "unpacked").iterdir()
    assert (prefix / "lib/pkgconfig/nystep.pc").is_file()
    for directory in ("examples/c", "tests/c", "tests/cpp", "tests/installed"):
        shutil.copytree(ROOT / directory, tmp_path / directory)
    keywords = {"cwd": tmp_path, "env": create_user_environment(has_cargo=False)}
    run_command("cmake", "-S", "tests/installed", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", **keywords)
    run_command("cmake", "--build", "build", "--config", "Release", **keywords)
    run_command("ctest", "--test-dir", "build", "-C", "Release", "--no-tests=error", "--output-on-failure", **keywords)


def test_the_wheel(tmp_path):
    (wheel,) = DIST.glob("nystep-*-py3-none-*.whl")
    assert sys.platform != "linux" or "manylinux" in wheel.name
    venv.create(tmp_path / "env", with_pip=True, symlinks=os.name != "nt")
    python = tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin") / "python"
    keywords = {"cwd": tmp_path, "env": create_user_environment(has_cargo=False)}
    run_command(python, "-m", "pip", "install", "--no-compile", wheel, **keywords)
    output = run_command(python, shutil.copy(ROOT / "examples/python/numpy_regression.py", tmp_path), **keywords)
    assert float(output.split("step 399: mean squared error")[1].split()[0]) < 1e-3


def test_the_julia_package(tmp_path):
    (package,) = DIST.glob("NyStep-[0-9]*.tar.gz")
    with tarfile.open(package) as contents:
        contents.extractall(tmp_path, filter="data")
    library = run_julia_example('Pkg.develop(path="NyStep")', tmp_path, has_cargo=False)
    assert library.is_relative_to(tmp_path / "depot/artifacts")
