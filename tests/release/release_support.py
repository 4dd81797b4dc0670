"""What the release tests share. They are too slow for scripts/test; docs/platforms.md says how to run them."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run_command(*command, **keywords):
    process = subprocess.run([str(part) for part in command], capture_output=True, text=True, **keywords)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def create_user_environment(has_cargo):
    """Returns the environment without the variables that point into the checkout, and optionally without cargo."""
    environment = {name: value for name, value in os.environ.items() if name not in ("NYSTEP_LIBRARY", "PYTHONPATH")}
    if not has_cargo:
        directories = [directory for directory in os.get_exec_path() if not shutil.which("cargo", path=directory)]
        environment["PATH"] = os.pathsep.join(directories)
    return environment


def run_julia_example(install_statement, directory, has_cargo):
    """Installs NyStep in a new project, and checks that the example learns. Returns the path of the loaded library."""
    code = f"""
        using Pkg
        pushfirst!(DEPOT_PATH, "depot" |> abspath)
        Pkg.activate("project")
        {install_statement}
        include("fit.jl")
        print(NyStep.C.libnystep)
    """
    shutil.copy(ROOT / "examples/julia/fit.jl", directory)
    output = run_command(ROOT / "scripts/julia", "-e", code, cwd=directory, env=create_user_environment(has_cargo))
    assert float(output.split("clean: mean squared error")[1].split()[0]) < 1e-3
    return Path(output.splitlines()[-1])
