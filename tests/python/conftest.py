import os
import sys

import pytest

# With "emulated" or "cuda", the tests of the C API run on the CUDA backend, and no others do.
ON_DEVICE = bool(os.environ.get("NYSTEP_TEST_DEVICE"))
if ON_DEVICE:
    import capi
    import device
    import device_tests

    capi.Optimizer = device.Optimizer


def pytest_addoption(parser):
    parser.addoption("--device-tests", choices=["quick", "all"], default="all")


def pytest_ignore_collect(collection_path):
    name = collection_path.stem
    is_excluded = name not in device_tests.MODULES if ON_DEVICE else name.startswith("test_cuda")
    return is_excluded and collection_path.suffix == ".py" or None


def pytest_collection_modifyitems(config, items):
    if ON_DEVICE:
        items[:] = [item for item in items if device_tests.is_selected(item, config.getoption("device_tests"))]


@pytest.fixture(autouse=True)
def configure_torch():
    """Seeds PyTorch if a collected test module imported it."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
        torch.set_num_threads(1)
