"""`clean-polar` in f64 NumPy, with exact momentum and singular value decompositions in place of Gram matrices.

It continues from the library's state after a first step, which the library starts from random numbers.
"""

import math

import numpy as np


def bound_singular_values(values):
    return np.sqrt(np.maximum(values**2, 1e-5 * values.max() ** 2 + 1e-24))


def compute_polar_factor(matrix):
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    return left * (values / bound_singular_values(values)) @ right


def whiten_block(block, min_divisor, iteration_count):
    left, values, right = np.linalg.svd(block, full_matrices=False)
    values = values / max(np.linalg.norm(values, 8), min_divisor)
    for _ in range(iteration_count):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def whiten_residual(residual, direction_norm, rank, block_size, iteration_count):
    row_count, column_count = residual.shape
    is_one_block = row_count < column_count and row_count <= block_size
    side = row_count if is_one_block else column_count
    width = column_count if is_one_block else 8 * math.ceil(column_count / math.ceil(column_count / block_size) / 8)
    blocks = np.hsplit(residual, range(width, column_count, width))
    result = np.hstack([whiten_block(block, 0.3 * direction_norm / side**0.5, iteration_count) for block in blocks])
    return result * np.sqrt((min(residual.shape) - rank) / max(np.sum(result**2), side / 4))


def equalize_gradient(state, gradient, weight, eps):
    for name, axis in [("row_variance", 1), ("column_variance", 0)]:
        state[name] += weight * (np.mean(gradient**2, axis)[:, None] - state[name])
    rows = state["row_variance"] + eps**2
    columns = state["column_variance"] + eps**2
    x = gradient * np.sqrt(columns.mean() / rows / columns.T)
    return x / max(1, np.sqrt(np.mean(x**2)) / 2)


def compute_update(state, gradient, beta1=0.7, beta2=0.99, eps=1e-8, block_size=512, ns_steps=2):
    def to_tall(matrix):
        return matrix.T if gradient.shape[0] < gradient.shape[1] else matrix

    state["counts"] += 1
    weight1, weight2 = ((1 - beta) / (1 - beta ** state["counts"][1]) for beta in (beta1, beta2))
    x = equalize_gradient(state, gradient, weight2, eps)
    if "momentum" not in state:
        state["momentum"] = state["residual"] + to_tall(state["momentum_factor"] @ state["basis"].T)
    momentum = state["momentum"] = state["momentum"] + weight1 * (x - state["momentum"])
    direction = (1 - beta1) * x + beta1 * momentum

    if "basis" in state:
        test_matrix = state["momentum_factor"] / np.linalg.norm(state["momentum_factor"], axis=0)
        left, values, _ = np.linalg.svd(to_tall(direction).T @ test_matrix, full_matrices=False)
        basis = left * values / bound_singular_values(values)
        state["momentum_factor"] = to_tall(momentum) @ basis
        leading = to_tall(direction) @ basis
        residual = direction - to_tall(leading @ basis.T)
        whitened = whiten_residual(residual, np.linalg.norm(direction), basis.shape[1], block_size, ns_steps)
        polar = compute_polar_factor(leading)
        update = (whitened + to_tall(polar @ basis.T)) / np.sqrt(np.sum(whitened**2) + np.sum(polar**2))
    else:
        update = compute_polar_factor(direction)
        update /= np.linalg.norm(update)
    size = min(1.2, 1.1 * np.sqrt((1 + beta1) / (1 - beta1) * np.mean(momentum**2)))
    return np.clip(update * size * np.sqrt(gradient.size), -10, 10)
