"""Compares gathers, scatters, sorts and selections with NumPy, and checks their index errors."""

import threading

import convd
import numpy as np
import pytest
from daemon_process import Daemon
from operator_cases import ALL_TYPES, DEVICES, NUMBER_TYPES, OperatorCase, generate_cases

REDUCTIONS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


@pytest.fixture(scope="module", params=DEVICES)
def client(request):
    options = {"devices": [request.param], "env": {"CONVD_EMULATOR": "large_card=1"}}
    with Daemon(**options) as daemon, daemon.connect() as connected_client:
        yield connected_client


def make_indices(case, size, shape):
    return np.asarray(case.random.integers(-size, size, shape), case.choose([np.int32, np.int64]))


def scatter_in_order(x, positions, updates, reduction):
    result = x.copy()
    with np.errstate(over="ignore", invalid="ignore"):
        for position, update in zip(positions, updates, strict=True):
            combine = REDUCTIONS.get(reduction, lambda _, new: new)
            result[position] = combine(result[position], update)
    return result


def test_gather(client):
    for case in generate_cases(client, 45):
        x = case.make_array(case.choose_shape(), case.choose(ALL_TYPES))
        axis = int(case.random.integers(-x.ndim, x.ndim))
        indices = make_indices(case, x.shape[axis], case.choose_shape(0, 2, (0, 9, 40)))
        y = case.graph.node("gather", case.add_input(x), case.add_operand(indices), axis=axis)
        case.check(y, np.take(x, indices, axis))


def test_gather_of_a_known_strided_range_is_a_view(client):
    case = OperatorCase(client)
    x, indices = case.make_array([50, 3]), 20 + 7 * np.arange(4)[:, None] - 2 * np.arange(5)
    y = case.graph.node("gather", case.add_input(x), indices.tolist(), axis=0)
    case.check(y, x[indices])
    assert case.list_operations(y) == ["copy"]


def test_gather_and_scatter_elements(client):
    for case in generate_cases(client, 45):
        x = case.make_array(case.choose_shape(1, 3), case.choose(NUMBER_TYPES))
        axis = int(case.random.integers(x.ndim))
        shape = [case.choose([size, size, max(size - 1, 1)]) for size in x.shape]
        shape[axis] = case.choose([1, 6, 5000 if x.ndim == 1 else 0])
        indices, updates = make_indices(case, x.shape[axis], shape), case.make_array(shape, x.dtype)
        grid = list(np.indices(shape))
        grid[axis] = indices
        nodes = case.add_input(x), case.add_operand(indices), case.add_operand(updates)
        case.check(case.graph.operator("GatherElements", *nodes[:2], axis=axis), x[tuple(grid)])
        reduction = case.choose(["none", *REDUCTIONS])
        positions = zip(*(coordinates.flat for coordinates in grid), strict=True)
        y = case.graph.operator("ScatterElements", *nodes, axis=axis, reduction=reduction)
        case.check(y, scatter_in_order(x, positions, updates.flat, reduction))


def test_gather_and_scatter_nd(client):
    for case in generate_cases(client, 45):
        x = case.make_array(case.choose_shape(), case.choose(NUMBER_TYPES))
        batch_rank = int(case.choose([0, case.random.integers(x.ndim)]))
        end = int(case.random.integers(batch_rank, x.ndim)) + 1
        shape = [*x.shape[:batch_rank], *case.choose_shape(0, 2, (7,))]
        components = [make_indices(case, size, shape) for size in x.shape[batch_rank:end]]
        indices = np.stack(components, -1)
        expected = x[(*np.indices(shape)[:batch_rank], *components)]
        nodes = case.add_input(x), case.add_operand(indices)
        case.check(case.graph.operator("GatherND", *nodes, batch_dims=batch_rank), expected)
        if batch_rank:
            continue
        updates, reduction = case.make_array(expected.shape, x.dtype), case.choose(["none", "add"])
        y = case.graph.operator("ScatterND", *nodes, case.add_operand(updates), reduction=reduction)
        positions = map(tuple, indices.reshape(-1, end))
        case.check(
            y, scatter_in_order(x, positions, updates.reshape(-1, *x.shape[end:]), reduction)
        )


def test_scatter_mean_includes_the_original_element(client):
    case = OperatorCase(client)
    arrays = np.int32([-2, 2, 7]), np.int64([0, 1, 1]), np.int32([1, 3, 5])
    y = case.graph.operator("ScatterElements", *map(case.add_input, arrays), reduction="mean")
    case.check(y, np.int32([-1, 3, 7]))


@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 3]), ("circular", [4, 13])])
def test_tensor_scatter(client, mode, starts):
    case = OperatorCase(client)
    cache, update = case.make_array([2, 3, 5, 4]), case.make_array([2, 3, 2, 4])
    nodes = map(case.add_input, (cache, update, np.int64(starts)))
    y, expected = case.graph.operator("TensorScatter", *nodes, mode=mode), cache.copy()
    for item, start in enumerate(starts):
        expected[item][:, (start + np.arange(2)) % 5] = update[item]
    case.check(y, expected)


def test_one_hot_ignores_indices_out_of_range(client):
    case = OperatorCase(client)
    indices = np.int64([[0, -1, 4], [-5, 2, -4]])
    y = case.graph.operator("OneHot", case.add_input(indices), 4, np.float32([2, 7]), axis=1)
    wrapped = np.where(indices < 0, indices + 4, indices)
    case.check(y, np.where(wrapped[:, None] == np.arange(4)[:, None], 7, 2), np.float32)


def test_arg_max_and_min(client):
    for case in generate_cases(client, 90):
        x = case.make_array(case.choose_shape(), case.choose([np.float32] * 8 + NUMBER_TYPES))
        if x.dtype.kind == "f" and case.seed % 2:
            x = x.round()
            x.flat[case.random.integers(x.size, size=3)] = case.choose([np.nan, np.inf, -np.inf])
        axis, keepdims = int(case.random.integers(x.ndim)), case.choose([0, 1])
        name, find = case.choose([("ArgMax", np.argmax), ("ArgMin", np.argmin)])
        last = case.choose([0, 0, 1])
        expected = find(np.flip(x, axis) if last else x, axis, keepdims=bool(keepdims))
        y = case.graph.operator(
            name, case.add_input(x), axis=axis, keepdims=keepdims, select_last_index=last
        )
        case.check(y, x.shape[axis] - 1 - expected if last else expected)


def test_top_k_is_stable(client):
    for case in generate_cases(client, 45):
        x = case.make_array(case.choose_shape(1, 3), case.choose(NUMBER_TYPES))
        x = x.round(1) if x.dtype.kind == "f" else x
        axis, largest = int(np.argmax(x.shape)), case.choose([0, 1])
        count = min(case.choose([0, 1, 5, 32, 33, 100, 1000]), x.shape[axis])
        order = np.argsort(x.astype(np.float64) * (1 - 2 * largest), axis, kind="stable")
        order = np.take(order, np.arange(count), axis)
        values, indices = case.graph.operator(
            "TopK", case.add_input(x), [count], axis=axis, largest=largest, outputs=2
        )
        case.check(indices, order)
        case.check(values, np.take_along_axis(x, order, axis))


def test_non_zero(client):
    for case in generate_cases(client, 18):
        shape = case.choose_shape(1, 3, (0, 300, 3000))
        x = case.make_array(shape, case.choose(ALL_TYPES))
        x *= case.random.random(shape) < case.choose([0, 0.01, 0.5, 1])
        padded, count = case.run(case.graph.operator("NonZeroPadded", case.add_input(x), outputs=2))
        assert padded.shape == (x.ndim, x.size)
        np.testing.assert_array_equal(padded[:, : count[0]], np.nonzero(x))
        assert not padded[:, count[0] :].any()


def suppress_boxes(low, high, scores, max_count, iou_threshold, score_threshold):
    areas, selected = (high - low).prod(1), []
    for i in np.argsort(-scores, kind="stable"):
        overlaps = np.minimum(high[selected], high[i]) - np.maximum(low[selected], low[i])
        shared = overlaps.clip(0).prod(1)
        is_distinct = (shared / (areas[selected] + areas[i] - shared) <= iou_threshold).all()
        if is_distinct and scores[i] > score_threshold and len(selected) < max_count:
            selected.append(i)
    return selected


def test_non_max_suppression(client):
    for case in generate_cases(client, 15):
        shape = case.choose([1, 2]), case.choose([1, 3]), case.choose([1, 64, 150])
        low = case.random.integers(0, 30, (shape[0], shape[2], 2)).astype(np.float32)
        high = low + case.random.integers(1, 12, low.shape).astype(np.float32)
        scores, has_centers = case.make_array(shape).round(1), case.seed % 2
        boxes = np.concatenate([(low + high) / 2, high - low] if has_centers else [high, low], -1)
        limits = case.choose([0, 5, 70, 1 << 40]), 0.25, case.choose([-np.inf, -0.5])
        score_threshold = None if np.isinf(limits[2]) else case.add_input(np.float32([limits[2]]))
        outputs = case.graph.operator(
            "NonMaxSuppressionPadded",
            *(case.add_input(boxes), case.add_input(scores), *limits[:2], score_threshold),
            center_point_box=has_centers,
            outputs=2,
        )
        padded, count = case.run(outputs)
        assert padded[: count[0]].tolist() == [
            [item, label, box]
            for item, label in np.ndindex(shape[:2])
            for box in suppress_boxes(low[item], high[item], scores[item, label], *limits)
        ], f"seed {case.seed}"


@pytest.mark.parametrize("index", [5, -6, 1 << 40, -(1 << 63)])
@pytest.mark.parametrize("name", ["GatherElements", "GatherND", "ScatterElements", "ScatterND"])
def test_index_out_of_range_fails_only_its_run(client, name, index):
    case = OperatorCase(client)
    arrays = [np.zeros([5, 1], np.float32), np.int64([[1], [4]]), np.ones([2, 1], np.float32)]
    arrays = arrays if name.startswith("Scatter") else arrays[:2]
    y = case.graph.operator(name, *(case.add_input(array, [0, 1]) for array in arrays))
    value = index if abs(index) < 1 << 43 else r"-\d+ or beyond"
    model = case.load(y)
    # A GPU launches the first runs, captures the next and replays the last.
    for _ in range(3):
        with pytest.raises(convd.Error, match=rf"{name}, node \d+: index is {value}.* -5 to 4"):
            model(arrays[0], np.int64([[1], [index]]), *arrays[2:])
        model(*arrays)


def test_known_index_out_of_range_is_rejected(client):
    case = OperatorCase(client)
    y = case.graph.node("gather", case.add_input(case.make_array([5])), [0, 1, 5], name="lookup")
    with pytest.raises(convd.Error, match=r'gather "lookup": index is 5, .* from -5 to 4'):
        case.run(y)


def test_index_out_of_range_fails_only_its_member_of_a_batch(client):
    case = OperatorCase(client)
    is_cpu = client.status()["devices"][0]["name"] == "cpu"
    # The CPU merges only runs that are long enough.
    token_count, width = (256, 512) if is_cpu else (4, 8)
    table, weights = case.make_array([10, width]).round(), case.make_array([width, width]).round()
    tokens = case.graph.input([token_count], dtype=np.int64)
    rows = case.graph.node("gather", table, tokens, name="embedding")
    merged_count = client.status()["jobs_merged"]
    model = case.load(case.graph.node("matmul", rows, weights))
    for _ in range(200):
        inputs = case.random.integers(0, 10, (11, token_count))
        inputs[1::3, -1] = 10 + np.arange(4)
        futures = [model.submit(indices) for indices in inputs]
        for indices, future in zip(inputs, futures, strict=True):
            if indices[-1] < 10:
                np.testing.assert_array_equal(future.result(), (table @ weights)[indices])
                continue
            with pytest.raises(convd.Error, match=f'"embedding": index is {indices[-1]},'):
                future.result()
        if client.status()["jobs_merged"] >= merged_count + 16:
            return
    pytest.fail("too few jobs were merged")


def test_indices_may_change_during_a_run(client):
    case = OperatorCase(client)
    indices, stop = client.empty([2000], np.int64), threading.Event()
    y = case.graph.node(
        "gather", np.full(4, 7, np.float32), case.graph.input([2000], dtype="int64")
    )

    def rewrite_indices():
        while not stop.is_set():
            indices[::100] = 1 << 40
            indices[:] = 1

    indices[:] = 1
    writer = threading.Thread(target=rewrite_indices)
    writer.start()
    try:
        model = case.load(y)
        for _ in range(20):
            try:
                assert (model(indices) == 7).all()
            except convd.Error as error:
                assert "must be from -4 to 3" in str(error)
    finally:
        stop.set()
        writer.join()
