"""A graph's convolutions keep each output's error bound, however they are planned."""

import numpy as np
import pytest
from graph_builder import GraphBuilder, make_graph_job
from reference import assert_matches


@pytest.mark.parametrize(
    ("shape", "filter_shape", "plan"),
    [
        ((2, 64, 28, 28), (64, 64, 3, 3), "winograd"),
        ((2, 256, 7, 7), (256, 256, 3, 3), "sparse"),
        ((1, 32, 96, 96), (32, 1, 7, 7), "bands"),
    ],
)
def test_outlier_pixels_stay_within_bounds(start_daemon, connect_raw, shape, filter_shape, plan):
    builder = GraphBuilder(connect_raw(start_daemon("--threads", "2", devices=["cpu"])))
    x = builder.transpose(builder.input(shape[0], *shape[2:], shape[1]), [0, 3, 1, 2])
    w, values = builder.constant(*filter_shape), np.moveaxis(builder.inputs[0], -1, 1)
    is_outlier = builder.rng.random((shape[0], 1, *shape[2:])) < 0.02
    values *= np.where(is_outlier, 1e8, 1) * (builder.rng.random(shape) < 0.3)
    padding, groups = filter_shape[2] // 2, shape[1] // filter_shape[1]
    geometry = {"pad_before": [padding], "pad_after": [padding], "groups": groups}
    rectified = builder.activation(x)
    graph = builder.create(builder.node("conv", np.empty(shape), rectified, w, **geometry))
    assert plan in " ".join(layer.plan for layer in builder.describe(graph, layers=True).layers)
    y = builder.client.run(make_graph_job(graph, *builder.inputs)).ravel()
    weights = w.array.astype(np.float32)
    assert_matches(
        y.reshape(shape), "conv", values.clip(0), weights, padding=padding, groups=groups
    )
    for merged in builder.run_concurrently(graph, 6):
        np.testing.assert_array_equal(merged, y)
