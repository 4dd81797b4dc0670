"""Unrolls a spiral sheet of 50,000 points with three eigenvectors of its neighbour graph, and plots the result."""

import argparse
import time

import numpy as np
import scipy.sparse as sp
from matplotlib.figure import Figure
from scipy.spatial import KDTree
from scipy.stats import spearmanr

import nystep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--points", type=int, default=50_000)
parser.add_argument("--output", default="spectral_embedding.png")
arguments = parser.parse_args()

n, neighbour_count, rng = arguments.points, 10, np.random.default_rng(0)
angle, height = np.sqrt(rng.uniform(25, 200, n)), rng.uniform(0, 55, n)
points = np.column_stack([angle * np.cos(angle), height, angle * np.sin(angle)])

nearest = KDTree(points).query(points, neighbour_count + 1)[1][:, 1:]
graph = sp.csr_array((np.ones(nearest.size), (np.arange(n).repeat(neighbour_count), nearest.ravel())), shape=(n, n))
graph = graph + graph.T
scale = sp.diags_array(graph.sum(axis=1) ** -0.5)

start_time = time.perf_counter()
result = nystep.eigs(scale @ graph @ scale, k=3)
print(f"eigenvalues {result.values} after {result.passes} passes and {time.perf_counter() - start_time:.2f} s")

# The first eigenvector only reflects the degrees. The next two vary slowest along the sheet.
embedding = scale @ result.vectors[:, 1:]
angle_correlation, height_correlation = (
    abs(spearmanr(actual, expected).statistic) for actual, expected in zip(embedding.T, (angle, height), strict=True)
)
print(f"rank correlation with the sheet's own axes: {angle_correlation:.3f} and {height_correlation:.3f}")

figure = Figure(figsize=(10, 4.5), layout="constrained")
rolled = figure.add_subplot(121, projection="3d", title="The points", elev=12, azim=-75)
rolled.scatter(*points.T, c=angle, s=1, linewidths=0)
unrolled = figure.add_subplot(122, title="Their embedding", xlabel="eigenvector 2", ylabel="eigenvector 3")
unrolled.scatter(embedding[:, 0], embedding[:, 1], c=angle, s=1, linewidths=0)
figure.savefig(arguments.output, dpi=110)
print(f"wrote {arguments.output}")
