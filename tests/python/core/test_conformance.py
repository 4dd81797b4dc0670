"""Every rule and dtype against the f64 references."""

import pytest
import torch

import reference
from capi import TORCH_DTYPE_CODES, Optimizer, lib
from support import (
    compute_max_error,
    compute_relative_error,
    compute_rms,
    compute_update,
    compute_updates,
    each_dtype,
    each_rule,
    get_initial_bases,
    make_decaying_gradients,
    make_rule_inputs,
    make_separated_gradients,
)

REFERENCES = {
    "clean": reference.clean,
    "clean-core": reference.clean_core,
    "adamw": reference.adamw,
    "sgd": reference.sgd,
    "muon": reference.muon,
    "soap": reference.soap,
}


def compute_expected_updates(gradients, options, **arguments):
    state = get_initial_bases(gradients[0].shape, **options) if options["rule"].startswith("clean") else {}
    arguments |= {"eps": options["eps"]} if "eps" in options else {}
    return [REFERENCES[options["rule"]](state, gradient.double().numpy(), **arguments) for gradient in gradients]


def make_inputs(rule, dtype, steps=30):
    if rule == "clean-core":
        # S is diagonal in bases just computed from G. With a small eps, Adam would amplify off-diagonal rounding.
        return make_separated_gradients(24, steps, dtype), {"rule": rule, "rank": 24, "eps": 1.0}
    return make_rule_inputs(rule, steps, dtype)


def get_tolerance(rule, dtype):
    if rule.startswith("clean"):
        # The references omit the sketch's 1e-6 Ω term, so f64 has the same tolerance as f32.
        return 2e-4
    return 1e-10 if dtype == torch.float64 else {"soap": 2e-3, "muon": 1e-4}.get(rule, 1e-5)


@pytest.mark.parametrize("rule", REFERENCES)
@each_dtype
def test_updates_match_the_reference(rule, dtype):
    gradients, options = make_inputs(rule, dtype)
    weights = torch.zeros(gradients[0].shape, dtype=torch.promote_types(dtype, torch.float32))
    assert compute_max_error(
        compute_updates(gradients, weights, **options), compute_expected_updates(gradients, options)
    ) < get_tolerance(rule, dtype)


@pytest.mark.parametrize("rule", REFERENCES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_are_within_one_ulp_of_the_reference_and_unbiased(rule, dtype):
    gradients, options = make_inputs(rule, dtype)
    actual = torch.stack(compute_updates(gradients, **options))
    expected = torch.stack([torch.as_tensor(update) for update in compute_expected_updates(gradients, options)])
    absolute_tolerance = 10 * get_tolerance(rule, dtype) * expected.abs().max()
    assert ((actual - expected).abs() <= torch.finfo(dtype).eps * expected.abs() + absolute_tolerance).all()
    assert abs(((actual - expected) * expected).sum() / expected.square().sum()) < 0.02 * torch.finfo(dtype).eps + 2e-5


@each_rule
@pytest.mark.parametrize(
    ("dtype", "low_precision_dtype"),
    [(torch.float32, torch.bfloat16), (torch.float32, torch.float16), (torch.float64, torch.float32)],
)
def test_low_precision_weights_are_the_master_weights_rounded_to_nearest(rule, dtype, low_precision_dtype):
    gradients = make_decaying_gradients((70, 53), 12, low_precision_dtype)
    master, reference_optimizer = torch.randn(70, 53, dtype=dtype), Optimizer(rule=rule, rank=8, weight_decay=0.1)
    low_precision_weights, optimizer = (
        torch.zeros(70, 53, dtype=low_precision_dtype),
        Optimizer(rule=rule, rank=8, weight_decay=0.1),
    )
    reference_optimizer.add(master.clone(), like=gradients[0])
    optimizer.add(master, like=gradients[0], copy_dtype=TORCH_DTYPE_CODES[low_precision_dtype])
    for gradient in gradients:
        optimizer.step([gradient], 0.01, copies=[low_precision_weights])
        reference_optimizer.step([gradient], 0.01)
        assert torch.equal(low_precision_weights, master.to(low_precision_dtype))
    assert compute_relative_error(master, reference_optimizer.weights[0]) < 1e-5


@pytest.mark.parametrize("seed", range(10))
def test_clean_on_the_specified_spectrum(seed):
    torch.manual_seed(seed)
    gradients, options = make_decaying_gradients((128, 96), 30), {"rule": "clean", "rank": 16}
    assert compute_max_error(compute_updates(gradients, **options), compute_expected_updates(gradients, options)) < 2e-4


@pytest.mark.parametrize(
    ("shape", "rank"),
    [
        ((131, 77), 1),
        ((77, 131), 5),
        ((1601, 833), 32),
        ((811, 1700), 8),
        ((400, 330), 300),
        ((90, 75), 13),
        ((75, 90), 21),
        ((110, 101), 37),
    ],
)
def test_clean_across_tiles(shape, rank):
    gradients, options = (
        make_decaying_gradients(shape, 11, decay=0.9 if rank < 100 else 0.995),
        {"rule": "clean", "rank": rank},
    )
    assert compute_max_error(compute_updates(gradients, **options), compute_expected_updates(gradients, options)) < (
        2e-4 if rank < 100 else 1e-3
    )


@pytest.mark.parametrize(("shape", "rank"), [((12, 96), 12), ((96, 12), 12), ((9, 8), 16)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 2e-4), (torch.float32, 1e-3)])
def test_clean_with_full_rank_bases(shape, rank, dtype, tolerance):
    """Equalization clusters a full-rank basis's eigenvalues, which amplifies f32 rounding by a varying factor."""
    gradients, options = make_decaying_gradients(shape, 11, dtype), {"rule": "clean", "rank": rank}
    assert (
        compute_max_error(compute_updates(gradients, **options), compute_expected_updates(gradients, options))
        < tolerance
    )


@pytest.mark.parametrize("shape", [(500, 3), (3, 500), (20, 5)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 2e-4), (torch.float32, 1e-3)])
def test_clean_on_a_side_shorter_than_the_rank(shape, dtype, tolerance):
    """The reference starts from the library's state, once the sketches have determined all of the longer basis."""
    optimizer = Optimizer([torch.zeros(shape, dtype=dtype)], rank=8, refresh_every=2)
    for _ in range(8):
        optimizer.step([torch.randn(shape, dtype=dtype)], 0.0)
    state = {name: array.double().numpy() for name, array in optimizer.get_state().items()} | {"t": 8}
    for _ in range(7):
        gradient = torch.randn(shape, dtype=dtype)
        expected = reference.clean(state, gradient.double().numpy(), refresh_every=2)
        assert compute_relative_error(compute_update(optimizer, gradient), expected) < tolerance


def test_clean_with_other_options():
    hyperparameters = {"beta1": 0.8, "beta2": 0.9, "eps": 1e-2, "refresh_every": 3, "mu": 0.4, "rho": 0.3}
    gradients, options = make_decaying_gradients((64, 48), 12), {"rule": "clean", "rank": 8}
    assert (
        compute_max_error(
            compute_updates(gradients, **options, **hyperparameters),
            compute_expected_updates(gradients, options, **hyperparameters),
        )
        < 2e-4
    )


@pytest.mark.parametrize("shape", [(40, 100), (100, 40)])
@pytest.mark.parametrize("ns_steps", [1, 5, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_muon_where_it_iterates_on_the_gram_matrix(shape, ns_steps, dtype):
    gradients, options = make_decaying_gradients(shape, 3, dtype), {"rule": "muon"}
    actual = compute_updates(gradients, **options, ns_steps=ns_steps)
    assert compute_max_error(actual, compute_expected_updates(gradients, options, ns_steps=ns_steps)) < get_tolerance(
        "muon", dtype
    )


def test_clean_during_and_after_its_first_refreshes():
    gradients, options = make_decaying_gradients((64, 48), 72), {"rule": "clean", "rank": 8}
    actual = compute_updates(gradients, **options, refresh_first=64)
    assert compute_max_error(actual, compute_expected_updates(gradients, options, refresh_first=64)) < 2e-4


@pytest.mark.parametrize(
    "shape", [(64, 48), (8, 48), (48, 8)], ids=["thin bases", "full-rank left basis", "full-rank right basis"]
)
@pytest.mark.parametrize("mean_scale", [0.25, 5], ids=["partial alignment", "boost at its limit"])
def test_clean_on_gradients_aligned_with_its_momentum(shape, mean_scale):
    """Uses f64: equalization clusters a full-rank basis's eigenvalues, which gives f32 errors of up to 1e-3."""
    options, [mean, *noises] = {"rule": "clean", "rank": 8}, make_decaying_gradients(shape, 15, torch.float64)
    gradients = [mean_scale * mean + noise for noise in noises]
    actual = compute_updates(gradients, **options)
    assert compute_max_error(actual, compute_expected_updates(gradients, options)) < 2e-4
    assert compute_max_error(actual, compute_updates(gradients, **options, boost="off")) > 0.1


@pytest.mark.parametrize("shape", [(64, 48), (8, 48)], ids=["thin bases", "full-rank left basis"])
def test_clean_on_gradients_that_overshoot(shape):
    options, [oscillation, *noises] = {"rule": "clean", "rank": 8}, make_decaying_gradients(shape, 15, torch.float64)
    gradients = [(-1) ** step * oscillation + noise for step, noise in enumerate(noises)]
    actual = compute_updates(gradients, **options)
    assert compute_max_error(actual, compute_expected_updates(gradients, options)) < 2e-4
    assert compute_rms(actual[-1]) < 0.8 * compute_rms(compute_updates(gradients, **options, boost="off")[-1])


@pytest.mark.parametrize(("shape", "rank"), [((200, 48), 8), ((200, 8), 8)], ids=["thin bases", "one full-rank basis"])
@pytest.mark.parametrize("inactive_fraction", [0.015, 0.4], ids=["partial embedding blend", "embedding table"])
def test_clean_on_an_embedding_table(shape, rank, inactive_fraction):
    options = {"rule": "clean", "rank": rank}
    gradients = [
        (5 * gradient + 0.1) * (torch.rand(shape[0], 1) > inactive_fraction)
        for gradient in make_decaying_gradients(shape, 14)
    ]
    actual = compute_updates(gradients, **options)
    assert compute_max_error(actual, compute_expected_updates(gradients, options)) < 1e-3
    assert compute_max_error(actual, compute_updates(gradients, **options, tables="off")) > 0.1


@pytest.mark.parametrize("rank", [8, 32])
@pytest.mark.parametrize("is_column_major", [False, True])
def test_clean_skips_runs_of_inactive_rows_across_tiles(rank, is_column_major):
    """The runs have every length, and some cover a whole band."""
    options = {"rule": "clean", "rank": rank}
    gradients = []
    for step, gradient in enumerate(make_decaying_gradients((1700, 800), 4)):
        is_active = torch.rand(1700, 1) < 0.15
        is_active[step * 300 : step * 300 + 800] = False
        gradient = gradient * is_active * (torch.arange(800) // 20 % 4 != step)
        gradients.append(gradient.T.contiguous().T if is_column_major else gradient)
    assert compute_max_error(compute_updates(gradients, **options), compute_expected_updates(gradients, options)) < 1e-3


@pytest.mark.parametrize("shape", [(290, 830), (830, 290)])
def test_muon_across_tiles(shape):
    gradients, options = make_decaying_gradients(shape, 3), {"rule": "muon"}
    assert compute_max_error(compute_updates(gradients, **options), compute_expected_updates(gradients, options)) < 1e-4


@pytest.mark.parametrize("spike_step", [1, 14])
def test_soap_clips_a_spike_as_the_reference_does(spike_step):
    gradients, options = make_rule_inputs("soap", 25, torch.float64)
    gradients[spike_step] *= 1e4
    assert compute_max_error(compute_updates(gradients, **options), compute_expected_updates(gradients, options)) < 1e-8


@pytest.mark.parametrize("order", [37, 256])
def test_soap_refreshes_an_ill_conditioned_basis_as_lapack_does(order):
    rotations = [torch.linalg.qr(torch.randn(order, order)).Q / torch.arange(1, order + 1) for _ in range(2)]
    optimizer = Optimizer([torch.zeros(order, order)], rule="soap", refresh_every=3)
    for _ in range(4):
        old_basis = optimizer.get_state()["left_basis"].double()
        optimizer.step([rotations[0] @ torch.randn(order, order) @ rotations[1].T], 0.0)
    state = optimizer.get_state()
    power_iterate = state["left_covariance"].double() @ old_basis
    expected = torch.linalg.qr(power_iterate[:, (old_basis * power_iterate).sum(0).argsort(descending=True)]).Q
    # Rounding may swap columns whose Rayleigh quotients are nearly equal.
    assert ((state["left_basis"] * expected).sum(0).abs() < 0.99).sum() <= order // 16


def test_soap_across_tiles():
    gradients, options = make_separated_gradients(400, 12, torch.float64), {"rule": "soap"}
    assert compute_max_error(compute_updates(gradients, **options), compute_expected_updates(gradients, options)) < 1e-8


def make_degenerate_gradient(kind):
    if kind == "rank one":
        return torch.randn(64, 1) * torch.randn(1, 48)
    if kind == "sparse rows":
        return torch.randn(64, 48) * (torch.rand(64, 1) < 0.1)
    gradient = torch.randn(64, 48) * (kind == "outlier")
    gradient[torch.randint(64, ()), torch.randint(48, ())] = 1e20 if kind == "outlier" else 1.0
    return gradient


@pytest.mark.parametrize("kind", ["rank one", "sparse rows", "one-hot", "outlier"])
def test_clean_on_degenerate_gradients_step_by_step(kind):
    """Equal eigenvalues let correct runs diverge, so the reference starts each step from the library's state."""
    optimizer = Optimizer([torch.zeros(64, 48)], rank=8)
    compute_update(optimizer, make_degenerate_gradient(kind))
    for step in range(1, 25):
        state = {name: array.double().numpy() for name, array in optimizer.get_state().items()} | {"t": step}
        gradient = make_degenerate_gradient(kind)
        expected = reference.clean(state, gradient.double().numpy(), refresh=False)
        assert compute_rms(compute_update(optimizer, gradient) - torch.as_tensor(expected)) < 1e-4


@pytest.mark.parametrize("hyperparameters", [{"mu": 0.0}, {"refresh_every": 3, "rho": 1.0}])
def test_clean_core_ablations(hyperparameters):
    gradients, options = make_inputs("clean-core", torch.float32)
    assert (
        compute_max_error(
            compute_updates(gradients, **options, **hyperparameters),
            compute_expected_updates(gradients, options, **hyperparameters),
        )
        < 1e-3
    )


def test_clean_core_with_thin_bases():
    """The sketch of a gradient of rank r is exact. Between refreshes, the step needs no random numbers."""
    gradient = make_separated_gradients(60, 1, torch.float64, rank=6)[0][:, :40].contiguous()
    optimizer = Optimizer([torch.zeros_like(gradient)], rule="clean-core", rank=6, mu=0)
    compute_update(optimizer, gradient)
    state = {name: array.numpy() for name, array in optimizer.get_state().items()} | {"t": 1}
    for side, x in [("left", gradient), ("right", gradient.T)]:
        basis = state[f"{side}_basis"]
        assert compute_relative_error(basis * state[f"{side}_eigenvalues"].T @ basis.T, x @ x.T) < 1e-2
    for gradient in make_decaying_gradients((60, 40), 8, torch.float64):
        assert (
            compute_relative_error(compute_update(optimizer, gradient), reference.clean_core(state, gradient.numpy()))
            < 1e-10
        )


@pytest.mark.parametrize("rule", ["clean", "clean-core"])
@pytest.mark.parametrize("transport", ["on", "off"])
def test_without_transport_a_refresh_does_not_rotate_the_moments(rule, transport):
    gradients, variances = make_decaying_gradients((64, 48), 5), []
    for refresh in (lib.NYS_REFRESH_NEVER, lib.NYS_REFRESH_NOW):
        optimizer = Optimizer([torch.zeros(64, 48)], rule=rule, rank=8, transport=transport, mu=0.1)
        for gradient in gradients[:4]:
            compute_update(optimizer, gradient)
        # clean-core refreshes before its step, so the last gradient's contribution to S must be negligible.
        optimizer.set(rho=0.01 if rule == "clean" else 1e12)
        compute_update(optimizer, gradients[4], refresh=refresh)
        variances.append(optimizer.get_state()["core_variance"])
    assert (compute_relative_error(*variances) < 1e-6) == (transport == "off")


def test_theorem_c1_with_fixed_bases_the_whitened_core_shrinks_geometrically():
    """G = BWC − A. With β₁ = 0 and a very large eps, Adam is a gradient step on S, as the theorem assumes."""
    m, n, rank, rho, eps = 30, 20, 6, 0.01, 1e9
    b, c = (torch.randn(side, 3 * side, dtype=torch.float64) for side in (m, n))
    b, c, a = b @ b.T / (3 * m), c @ c.T / (3 * n), torch.randn(m, n, dtype=torch.float64)
    weights = torch.zeros(m, n, dtype=torch.float64)
    optimizer = Optimizer([weights], rule="clean-core", rank=rank, beta1=0, eps=eps, rho=rho, refresh_every=10**6)
    optimizer.step([-a], 0.0)
    state = optimizer.get_state()
    left, right = state["left_basis"], state["right_basis"]
    inverse_roots = [(state[f"{side}_eigenvalues"] + rho).rsqrt() for side in ("left", "right")]

    # S' = S − η D_L LᵀBL S RᵀCR D_R. That map is symmetric for the norm ‖D_L^(−½) S D_R^(−½)‖.
    spectra = [
        torch.linalg.eigvalsh(d.sqrt() * (u.T @ k @ u) * d.sqrt().T)
        for d, u, k in zip(inverse_roots, (left, right), (b, c), strict=True)
    ]
    eta = 1 / float(spectra[0][-1] * spectra[1][-1])
    rate = 1 - eta * float(spectra[0][0] * spectra[1][0])
    norms = []
    for _ in range(60):
        gradient = b @ weights @ c - a
        norms.append(float((inverse_roots[0].sqrt() * (left.T @ gradient @ right) * inverse_roots[1].sqrt().T).norm()))
        optimizer.step([gradient], eta * eps)
    assert rate < 0.95
    assert all(norms[step + 1] <= rate * norms[step] * (1 + 1e-6) for step in range(59))
