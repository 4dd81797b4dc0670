"""Which tests of the C API run on the CUDA backend."""

import re

import torch

import device

MODULES = {
    f"test_{name}"
    for name in (
        "conformance",
        "numerics",
        "layouts",
        "training_loops",
        "checkpoints",
        "shards",
        "meshes",
        "third_party",
        "stiefel",
        "polar",
        "grad_norm",
        "adam_import",
    )
} | {"test_cuda", "test_cuda_kernels", "test_cuda_loops", "test_cuda_runtime", "test_step_checks"}
if device.IS_EMULATED:
    MODULES.add("test_cuda_bindings")

# The first test starts a process that runs on the CPU. test_cuda.py has a CUDA version of the second.
CPU_ONLY_TESTS = {
    "test_resuming_in_a_new_process",
    "test_nonfinite_error_fails_the_step_and_the_hundredth_skip_fails_in_any_case",
}
# Thousands of steps, or large matrices, which take the emulator up to minutes each.
SLOW_TEST_PATTERN = re.compile(
    r"across_tiles(?!\[shape[01]-)|specified_spectrum\[[1-9]|large_strided|far_below_one_ulp"
    r"|zero_first_gradient|stays_bounded|at_every_scale|ten_thousand|geoopt|outperforms_adamw"
    r"|polar_shards.*\[(?!8-tall|8-wide\]|32-few rows)|size_of_adams|subtractive_dither\[shape1|dead_rows"
    r"|mesh_shards_match.*\[(?!(clean|clean-polar|muon)-columns|(clean|adamw)-rows and columns)|wide_and_narrow"
    r"|sustained_oscillation|damping_lowers_the_loss|first_refreshes_do_not_stall|one_constant_direction"
    r"|side_shorter_than_the_rank.*shape1|during_and_after_its_first|memory_per_process"
    r"|regular_division\[(?!separate|one block)|exchange_only|16_bit_weights_stay_within|full_boost"
    r"|degenerate_gradients.*\[48-.*core"
    r"|different_layouts|lower_rank_than_the_basis\[(?!narrow-torch.float32)|slices_of_the_unsharded"
)
# These modules repeat each test for every dtype. test_conformance.py covers the dtypes, and test_polar.py its rule.
F32_ONLY_MODULES = {"test_numerics", "test_layouts", "test_training_loops", "test_checkpoints"}


def is_selected(item, test_set):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    is_redundant = item.path.stem in F32_ONLY_MODULES and (
        params.get("dtype") not in (None, torch.float32) or params.get("rule") == "clean-polar"
    )
    return item.originalname not in CPU_ONLY_TESTS and (
        test_set == "all" or not (is_redundant or SLOW_TEST_PATTERN.search(item.name))
    )
