"""The rules in f64 NumPy, transcribed from their equations, with every block formed in full.

Each maps a state and a gradient to the update U, where W ← (1 − lr·decay) W − lr·U.
State arrays have the library's names and shapes, so a test can start a reference from the library's state.
"""

import numpy as np


def compute_ema_weight(beta, t):
    return (1 - beta) / (1 - beta**t)


def update_mean(state, name, sample, w):
    old = state.get(name, 0.0)
    state[name] = old + w * (sample - old)
    return state[name]


def increment_step(state):
    state["t"] = state.get("t", 0) + 1
    return state["t"]


def compute_rms(block):
    return np.sqrt(np.mean(block**2))


def cap_rms(block, limit):
    return block / max(1, compute_rms(block) / limit)


def compute_top_eigenpairs(matrix, count):
    values, vectors = np.linalg.eigh(matrix)
    return values[::-1][:count], vectors[:, ::-1][:, :count]


def merge_basis(state, side, x, test_matrix, mu):
    """Stores the top eigenpairs of a blend of the old basis and a Nyström sketch, and returns the rotation."""
    basis, old = state[f"{side}_basis"], state.get(f"{side}_eigenvalues", np.zeros((1, 1))).ravel()
    sketch, core = x @ x.T @ test_matrix, test_matrix.T @ x @ x.T @ test_matrix
    nystrom = sketch @ np.linalg.solve(core + 1e-6 * np.linalg.norm(core, 2) * np.eye(len(core)), sketch.T)
    shift = 1e-5 * (mu * old.max() + np.trace(nystrom)) + 1e-12
    values, vectors = compute_top_eigenpairs(
        (basis * (mu * old + shift)) @ basis.T + (1 - mu) * nystrom, basis.shape[1]
    )
    # Vectors whose eigenvalue is the shift alone are chosen within their span by their overlap with the old basis.
    weights = np.sqrt((mu * old + shift) * np.arange(len(values)) / len(values) * shift)[:, None]
    coordinates = weights * (basis.T @ vectors) / np.sqrt(values) * np.clip(12 - 10 * values / shift, 0, 1)
    vectors = vectors @ compute_top_eigenpairs(np.diag(values) - coordinates.T @ coordinates, len(values))[1]
    state[f"{side}_basis"], state[f"{side}_eigenvalues"] = vectors, np.maximum(values - shift, 0)[:, None]
    return vectors.T @ basis


def clean(state, g, beta1=0.9, beta2=0.99, eps=1e-8, refresh_every=10, refresh_first=2, mu=0.7, rho=0.01, refresh=True):
    t, (m, n) = increment_step(state), g.shape
    w1, w2 = compute_ema_weight(beta1, t), compute_ema_weight(beta2, t)
    left, right = state["left_basis"], state["right_basis"]

    def compute_factored_scale(block, rows, columns, floor):
        p = update_mean(state, rows, np.mean(block**2, 1)[:, None], w2)
        q = update_mean(state, columns, np.mean(block**2, 0)[:, None], w2)
        return np.sqrt(p.mean() + floor**2) / np.sqrt(p + floor**2) / np.sqrt(q + floor**2).T

    x = cap_rms(g * compute_factored_scale(g, "row_variance", "column_variance", eps), 2)
    left_complement, right_complement = np.eye(m) - left @ left.T, np.eye(n) - right @ right.T
    overlap = np.sum(x.T @ left * state.get("column_momentum", 0)) + np.sum(x @ right * state.get("row_momentum", 0))
    m_left = update_mean(state, "column_momentum", x.T @ left, w1).T
    m_right = update_mean(state, "row_momentum", x @ right, w1)
    m_core = (m_left @ right + left.T @ m_right) / 2
    variance = update_mean(state, "core_variance", (left.T @ x @ right) ** 2, w2)
    directions = left @ cap_rms(m_core / np.sqrt(variance + rho**2), 1) @ right.T
    has_a, has_b, residual, residual_mean_square = right.shape[1] < n, left.shape[1] < m, 0, 0
    if has_a:
        factors = compute_factored_scale(
            left.T @ x @ right_complement, "column_strip_rank_variance", "column_strip_variance", rho
        )
        block_a = cap_rms(m_left @ right_complement * factors, 1)
    if has_b:
        factors = compute_factored_scale(
            left_complement @ x @ right, "row_strip_variance", "row_strip_rank_variance", rho
        )
        block_b = cap_rms(left_complement @ m_right * factors, 1)
    squared_norm = np.sum(directions**2) + (np.sum(block_a**2) if has_a else 0) + (np.sum(block_b**2) if has_b else 0)
    directions = directions + (left @ block_a if has_a else 0) + (block_b @ right.T if has_b else 0)
    if has_a and has_b:
        residual = left_complement @ x @ right_complement
        z = max(np.mean(residual**2), 0.01 * np.mean(x**2))
        tau = 1 / np.sqrt(np.maximum(update_mean(state, "tail_variance", z, w2), z) + rho**2)
        residual, residual_mean_square = tau * residual, tau**2 * z
    alignment = np.clip(overlap / (np.sum(m_left**2) + np.sum(m_right**2) + 1e-30), -3, 1)
    recent_alignment = update_mean(state, "recent_agreement", alignment, 0.4)
    kappa, damping = np.maximum(recent_alignment, 0), 1 / (1 + np.maximum(-recent_alignment, 0) / 2)
    momentum = left @ (m_core @ right.T + m_left @ right_complement) + left_complement @ m_right @ right.T
    momentum_rms = np.sqrt((np.sum(m_left**2) + np.sum(m_right**2) - np.sum(m_core**2)) / g.size)
    boost, rescaling = 1 + 3 * kappa, np.clip(momentum_rms / np.sqrt(squared_norm / g.size + 1e-36), 1, 1e4)
    sigma = np.minimum(1, np.sqrt(update_mean(state, "mean_square", np.mean(x**2), w2)))
    residual_coefficient, directions_coefficient = boost * damping, boost * rescaling ** min(1, 3 * kappa)
    lasting_alignment = update_mean(state, "lasting_agreement", alignment, 0.05)
    momentum_coefficient = 3 * np.clip(lasting_alignment / (1 - 0.95**t), 0, kappa)
    sigma = sigma / (1 + 4 * np.maximum(-lasting_alignment - 0.5, 0))
    in_subspace_rms = directions_coefficient * np.sqrt(squared_norm / g.size) + momentum_coefficient * momentum_rms
    update_rms = sigma * np.sqrt(residual_coefficient**2 * residual_mean_square + in_subspace_rms**2)
    update = (
        sigma
        * (residual_coefficient * residual + directions_coefficient * directions + momentum_coefficient * momentum)
        / np.maximum(1, update_rms / 2)
    )
    embedding_fraction = 0
    if has_b and m > n:
        is_active, was_active = np.any(g != 0, 1), state.get("row_used", np.zeros((m, 1)))[:, 0] > 0
        changed_row_count = min(np.sum(is_active & ~was_active), np.sum(was_active & ~is_active))
        change_rate, state["row_used"] = (
            update_mean(state, "turnover", changed_row_count / max(is_active.sum(), 1), w2),
            is_active[:, None],
        )
        embedding_fraction = np.minimum(1, change_rate / 0.02) ** 2
        update = (1 - embedding_fraction) * update + embedding_fraction * cap_rms(
            boost * (x + 6 * (1 - change_rate) * left @ m_left), 2
        )
    update = np.clip(update, -10, 10) * (state["row_variance"] > 0) * (state["column_variance"] > 0).T
    update = np.where((g != 0) | (embedding_fraction == 1), update, 0)

    if refresh and (t <= refresh_first or t % refresh_every == 0):
        mu = max(mu, beta1) if t <= refresh_first else mu
        left_rotation, right_rotation = (
            merge_basis(state, "left", x, left, mu),
            merge_basis(state, "right", x.T, right, mu),
        )
        state["column_momentum"], state["row_momentum"] = (left_rotation @ m_left).T, m_right @ right_rotation.T
        state["core_variance"] = left_rotation**2 @ variance @ (right_rotation**2).T
        for name, rotation in [
            ("column_strip_rank_variance", left_rotation),
            ("row_strip_rank_variance", right_rotation),
        ]:
            if name in state:
                state[name] = rotation**2 @ state[name]
    return update


def clean_core(state, g, beta1=0.9, beta2=0.999, eps=1e-8, refresh_every=10, mu=0.95, rho=0.01):
    """Refreshes only full-rank bases, whose sketch is the same for every orthonormal test matrix."""
    t, zeros = increment_step(state), np.zeros((state["left_basis"].shape[1], state["right_basis"].shape[1]))
    mean, variance = (state.get(name, zeros) for name in ("core_momentum", "core_variance"))
    if (t - 1) % refresh_every == 0:
        rotations = [merge_basis(state, side, x, np.eye(len(x)), mu) for side, x in [("left", g), ("right", g.T)]]
        centered_variance, mean = np.maximum(variance - mean**2, 0), rotations[0] @ mean @ rotations[1].T
        variance = rotations[0] ** 2 @ centered_variance @ (rotations[1] ** 2).T + mean**2
    left, right = state["left_basis"], state["right_basis"]
    s = left.T @ g @ right / np.sqrt(state["left_eigenvalues"] + rho) / np.sqrt(state["right_eigenvalues"] + rho).T
    state["core_momentum"] = mean + compute_ema_weight(beta1, t) * (s - mean)
    state["core_variance"] = variance + compute_ema_weight(beta2, t) * (s**2 - variance)
    return left @ (state["core_momentum"] / (np.sqrt(state["core_variance"]) + eps)) @ right.T


def adamw(state, g, beta1=0.9, beta2=0.999, eps=1e-8):
    t = increment_step(state)
    return update_mean(state, "m", g, compute_ema_weight(beta1, t)) / (
        np.sqrt(update_mean(state, "v", g**2, compute_ema_weight(beta2, t))) + eps
    )


def sgd(state, g, beta1=0.9):
    state["m"] = beta1 * state.get("m", 0) + g
    return state["m"]


def muon(state, g, beta1=0.95, ns_steps=5):
    """The Newton–Schulz iteration acts only on the singular values."""
    direction = (1 - beta1) * g + beta1 * update_mean(state, "m", g, 1 - beta1)
    left, values, right = np.linalg.svd(direction / np.linalg.norm(direction), full_matrices=False)
    for _ in range(ns_steps):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return 0.2 * np.sqrt(max(g.shape)) * (left * values) @ right


def soap(state, g, beta1=0.95, beta2=0.95, eps=1e-8, refresh_every=10):
    """The momentum is stored in the original coordinates."""
    t, update = increment_step(state) - 1, np.zeros_like(g)
    if state.get("energy", 0) > eps**2 * g.size:
        g = cap_rms(g, 10 * np.sqrt(state["energy"] / g.size))
    update_mean(state, "energy", np.sum(g**2), compute_ema_weight(beta2, t + 1))
    if t > 0:
        left, right = state["bases"]
        mean = left.T @ update_mean(state, "m", g, 1 - beta1) @ right
        direction = mean / (np.sqrt(update_mean(state, "v", (left.T @ g @ right) ** 2, 1 - beta2)) + eps)
        update = np.sqrt(1 - beta2**t) / (1 - beta1**t) * left @ direction @ right.T
    covariances = [update_mean(state, "rows", g @ g.T, 1 - beta2), update_mean(state, "columns", g.T @ g, 1 - beta2)]
    if t == 0:
        state["bases"] = [compute_top_eigenpairs(covariance, len(covariance))[1] for covariance in covariances]
    elif t % refresh_every == 0:
        for axis, (covariance, basis) in enumerate(zip(covariances, state["bases"], strict=True)):
            order = np.argsort(-np.diag(basis.T @ covariance @ basis))
            state["v"] = np.take(state["v"], order, axis)
            state["bases"][axis] = np.linalg.qr(covariance @ basis[:, order])[0]
    return update
