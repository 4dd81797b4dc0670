"""The effect of a save on an existing file, and checkpoints with very large headers."""

import contextlib
import os
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest

import nystep

Saver = nystep.Optimizer | nystep.Stream
OTHER_USER_ID = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it needs files of two users")


@pytest.fixture(params=["optimizer", "stream"])
def saver(request: pytest.FixtureRequest) -> Saver:
    return nystep.Optimizer([np.zeros((4, 4))], threads=1) if request.param == "optimizer" else nystep.Stream(4, 1)


@pytest.fixture
def expected_bytes(saver: Saver, tmp_path: Path) -> bytes:
    saver.save(tmp_path / "expected")
    return (tmp_path / "expected").read_bytes()


@pytest.fixture
def directory() -> Iterator[Path]:
    """A temporary directory that, unlike `tmp_path`, any user can write to."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o777)
        yield Path(name)


@contextlib.contextmanager
def drop_privileges() -> Iterator[None]:
    user_id = os.geteuid()
    os.seteuid(user_id or OTHER_USER_ID)
    try:
        yield
    finally:
        os.seteuid(user_id)


def test_a_read_only_file_is_rejected(saver: Saver, directory: Path) -> None:
    path = directory / "best"
    with drop_privileges():
        path.write_bytes(b"old")
        path.chmod(0o444)
        with pytest.raises(OSError, match="best.*Permission denied"):
            saver.save(path)
    assert path.read_bytes() == b"old" and os.listdir(directory) == ["best"]


def test_a_chain_of_dangling_links_is_written_through(saver: Saver, expected_bytes: bytes, directory: Path) -> None:
    (directory / "runs").mkdir()
    (directory / "latest").symlink_to("runs/current")
    (directory / "runs/current").symlink_to("step-1")
    saver.save(directory / "latest")
    assert (directory / "latest").is_symlink() and (directory / "runs/current").is_symlink()
    assert (directory / "runs/step-1").read_bytes() == expected_bytes


@pytest.mark.parametrize(("target", "message"), [("link", "symbolic links"), ("missing/file", "No such file")])
def test_an_unresolvable_link_is_rejected(saver: Saver, directory: Path, target: str, message: str) -> None:
    (directory / "link").symlink_to(target)
    with pytest.raises(OSError, match=message):
        saver.save(directory / "link")
    assert os.readlink(directory / "link") == target and os.listdir(directory) == ["link"]


@needs_root
@pytest.mark.parametrize("may_change_owner", [True, False])
def test_the_owner_and_the_mode_are_kept(
    saver: Saver, expected_bytes: bytes, directory: Path, may_change_owner: bool
) -> None:
    path = directory / "shared"
    path.write_bytes(b"longer than the checkpoint" * 1000)
    os.chown(path, OTHER_USER_ID - 1, OTHER_USER_ID - 2)
    path.chmod(0o646)
    with contextlib.nullcontext() if may_change_owner else drop_privileges():
        saver.save(path)
    status = path.stat()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (OTHER_USER_ID - 1, OTHER_USER_ID - 2, 0o646)
    assert path.read_bytes() == expected_bytes and os.listdir(directory) == ["shared"]


def test_a_header_over_the_safetensors_limit_is_saved_and_resumes(tmp_path: Path) -> None:
    """Long names reach the limit with a tenth of the parameters that ordinary names need."""
    rng = np.random.default_rng(0)
    weights, first_gradients, second_gradients = rng.standard_normal((3, 6500, 4, 4), np.float32)

    def make_optimizer(arrays: np.ndarray, rank: int | None = None) -> nystep.Optimizer:
        return nystep.Optimizer({f"{index:01000}": array for index, array in enumerate(arrays)}, rank=rank, threads=1)

    uninterrupted = make_optimizer(weights, rank=32)
    uninterrupted.step(list(first_gradients), 0.01)
    path = tmp_path / "checkpoint"
    uninterrupted.save(path)
    with path.open("rb") as file:
        assert struct.unpack("<Q", file.read(8))[0] > 100_000_000
    resumed_weights = weights.copy()
    # Until the load supplies the rank, these matrices have only AdamW's few arrays.
    resumed = make_optimizer(resumed_weights)
    resumed.load(path)
    with pytest.raises(ValueError, match="many more parameters"):
        make_optimizer(weights[:1]).load(path)
    path.unlink()
    for optimizer in (uninterrupted, resumed):
        optimizer.step(list(second_gradients), 0.01)
    np.testing.assert_array_equal(resumed_weights, weights)
