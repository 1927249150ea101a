"""Models whose shapes depend on values: static inputs, segments and If."""

import convd
import numpy as np
import pytest
from daemon_process import wait_until
from raw_client import NEEDS_EMULATOR, RawClient, pb

MAX_SEGMENTS = 32


def make_ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def make_integers(*values):
    return np.array(values, np.int64)


def load_reshape_model(client, name=None):
    graph = convd.Graph()
    x, shape = graph.input([-1], "x"), graph.input([-1], "shape", "int64")
    return client.load_graph(graph, graph.node("add", graph.node("reshape", x, shape), 1.0), name)


def add_prefix(graph, x):
    """Returns the first `x[0]` elements of `x`, which ends a segment."""
    count = graph.node("cast", graph.node("slice", x, [0], [1]), dtype="int64")
    return graph.node("slice", x, [0], count)


def load_prefix_model(client):
    """Has three segments, and an output from each."""
    graph = convd.Graph()
    doubled = graph.node("multiply", graph.input([-1], "x"), 2.0, name="doubled")
    shifted = graph.node("subtract", add_prefix(graph, doubled), 1.0, name="shifted")
    last = graph.node("concat", add_prefix(graph, shifted), doubled, name="last")
    return client.load_graph(graph, [doubled, shifted, last])


def assert_prefix_outputs(outputs, x):
    doubled = 2 * x
    shifted = doubled[: int(doubled[0])] - 1
    expected = doubled, shifted, np.concatenate([shifted[: int(shifted[0])], doubled])
    for output, expected_output in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(output, expected_output, strict=True)


def count_arenas(client):
    return sum(tenant["arenas"] for tenant in client.status()["tenants"])


def test_plans_for_many_lengths_stay_cached(start_daemon):
    with start_daemon().connect() as client:
        graph = convd.Graph()
        model = client.load_graph(graph, graph.node("add", graph.input([-1]), 1.0))

        def plan_length(length):
            model.explain(make_ramp(length), timed=False)
            return client.status()["client_bytes"]

        charged_bytes = [plan_length(length) for length in range(1, 101)]
        assert min(np.diff(charged_bytes)) > 0
        assert plan_length(1) == charged_bytes[-1]


def test_static_input_is_part_of_the_plan_key(client):
    model, x = load_reshape_model(client), make_ramp(12)
    for shape in [(3, 4), (4, 3), (3, 4), (2, -1, 2), (12,)]:
        expected = x.reshape(shape) + 1
        np.testing.assert_array_equal(model(x, make_integers(*shape)), expected, strict=True)
        np.testing.assert_array_equal(model.submit(x, make_integers(*shape)).result(), expected)
    assert model(x[:0], make_integers(-1, 5)).shape == (0, 5)
    assert model(x, make_integers(6, 0, 2)[::-2]).shape == (2, 6)
    assert model(x, client.upload(make_integers(1, 12))).shape == (1, 12)


def test_large_dynamic_outputs_leave_no_arena(start_daemon, transport):
    with start_daemon(tcp=True).connect(transport) as client:
        model, x = load_reshape_model(client), make_ramp(1_100_000)
        shape, expected = make_integers(1000, -1), x.reshape(1000, -1) + 1
        assert np.array_equal(model(x, shape), expected)
        assert np.array_equal(model.submit(x, shape).result(), expected)
        arena_count = count_arenas(client)
        assert np.array_equal(model(x, shape), expected)
        assert count_arenas(client) <= arena_count


def test_dynamic_output_goes_to_a_given_array_or_stays_resident(client):
    model, x, shape = load_reshape_model(client), make_ramp(6), make_integers(2, 3)
    expected, out = x.reshape(2, 3) + 1, np.zeros((3, 2), np.float32).T
    assert model(x, shape, out=out) is out
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(model(x, shape, resident=True).numpy(), expected)
    np.testing.assert_array_equal(model.submit(x, shape, resident=True).result().numpy(), expected)
    for wrong_shape in [(3, 2), (0, 3)]:
        with pytest.raises(convd.Error, match=r"out has shape .*\[2, 3\]"):
            model(x, shape, out=np.zeros(wrong_shape, np.float32))


def test_invalid_static_inputs_are_named(local_client):
    model = load_reshape_model(local_client)
    for shape, message in [
        (make_integers(5, 5), "reshape"),
        (np.ones(8193, np.int64), r'"shape": it is int64 \[8193\].* 65536 bytes'),
        (np.ones(2, np.int32), '"shape".* int32, but must be int64'),
    ]:
        with pytest.raises(convd.Error, match=message):
            model(make_ramp(12), shape)


def test_static_input_is_read_after_the_job_that_writes_it(local_client):
    graph = convd.Graph()
    sizes = graph.node(
        "mean", graph.node("matmul", graph.input([2, -1]), graph.input([-1, 256])), [1]
    )
    writer = local_client.load_graph(graph, graph.node("cast", sizes, dtype="int64"))
    model, shape = load_reshape_model(local_client), local_client.empty(2, np.int64)
    a, b = np.zeros((2, 8192), np.float32), np.ones((8192, 256), np.float32)
    a[:, 0], shape[:] = (3, 4), (2, 6)
    written = writer.submit(a, b, out=shape)
    assert model(make_ramp(12), shape).shape == (3, 4)
    written.result()


def test_segments_run_as_one_job(start_daemon, transport):
    with start_daemon(tcp=True).connect(transport) as client:
        model = load_prefix_model(client)
        inputs = [make_ramp(20) + first for first in (1, 2, 5, 2, 30)]
        for x in inputs:
            assert_prefix_outputs(model(x), x)
        futures = [model.submit(x) for x in inputs]
        for x, future in zip(inputs, futures, strict=True):
            assert_prefix_outputs(future.result(), x)
        assert client.status()["jobs_done"] == 2 * len(inputs)


@NEEDS_EMULATOR
def test_segments_and_resident_static_inputs_on_a_gpu(start_daemon):
    daemon = start_daemon(devices=["emulator"], env={"CONVD_EMULATOR": "large_card=1"})
    with daemon.connect() as client:
        model, inputs = load_prefix_model(client), [make_ramp(20) + 1 + i % 2 for i in range(8)]
        for _ in range(3):
            for x, future in [(x, model.submit(x)) for x in inputs]:
                assert_prefix_outputs(future.result(), x)
        assert_prefix_outputs(model(client.upload(inputs[0])), inputs[0])
        shape = client.upload(make_integers(2, 3))
        y = load_reshape_model(client)(make_ramp(6), shape)
        np.testing.assert_array_equal(y, make_ramp(2, 3) + 1)


def test_parallel_chains_share_their_segments(local_client):
    """More values cross the cut than a graph may have inputs."""
    graph = convd.Graph()
    x = graph.input([-1])
    chains = [add_prefix(graph, graph.node("add", x, float(i))) for i in range(150)]
    model = local_client.load_graph(graph, graph.node("concat", *chains))
    values = make_ramp(40)
    expected = np.concatenate([(values + i)[:i] for i in range(150)])
    np.testing.assert_array_equal(model(values), expected)


def test_later_segment_gets_earlier_shapes_and_constants(local_client):
    graph, weights = convd.Graph(), make_ramp(3000, 2)
    x = graph.node("add", graph.input([-1]), 1.0)
    prefix = add_prefix(graph, x)
    shape = graph.node("concat", graph.node("shape", x), graph.node("shape", prefix))
    rows = graph.node(
        "slice", graph.node("transpose", weights), [0], graph.node("shape", prefix), [1]
    )
    model = local_client.load_graph(
        graph, [graph.node("expand", prefix, shape), graph.node("matmul", rows, prefix), shape]
    )
    expanded, product, sizes = model(make_ramp(5) + 2)
    np.testing.assert_array_equal(expanded, [[3, 4, 5]] * 5)
    np.testing.assert_array_equal(product, weights.T[:, :3] @ [3, 4, 5])
    np.testing.assert_array_equal(sizes, [5, 3])


def load_segment_chain(client, segment_count):
    graph = convd.Graph()
    x = graph.input([-1])
    for _ in range(segment_count - 1):
        x = graph.node("subtract", add_prefix(graph, x), 1.0)
    return client.load_graph(graph, x)


def test_segment_limit(local_client):
    model = load_segment_chain(local_client, MAX_SEGMENTS)
    np.testing.assert_array_equal(model(np.full(50, 40, np.float32)), [9] * 10)
    with pytest.raises(convd.Error, match=f"33 segments.* limit is {MAX_SEGMENTS}"):
        load_segment_chain(local_client, MAX_SEGMENTS + 1)


def test_limit_on_nodes_that_segments_repeat(local_client):
    graph = convd.Graph()
    x, offset = graph.input([-1]), graph.node("floor", 1.0)
    for _ in range(2100):
        offset = graph.node("floor", offset)
    for _ in range(MAX_SEGMENTS - 1):
        x = add_prefix(graph, graph.node("add", x, offset))
    with pytest.raises(convd.Error, match="nodes in total; the limit is 65536"):
        local_client.load_graph(graph, graph.node("add", x, offset))


def load_slow_second_segment(client):
    """The second segment multiplies for minutes, in short tasks."""
    graph = convd.Graph()
    x = graph.input([-1])
    first = graph.node("slice", add_prefix(graph, x), [0], [1])
    y = graph.node("expand", first, [1024, 1024])
    for _ in range(1000):
        y = graph.node("matmul", y, y)
    return client.load_graph(graph, y)


def test_later_segment_obeys_deadline_cancellation_and_disconnection(start_daemon):
    daemon, x = start_daemon(devices=["cpu"]), np.ones(4, np.float32)

    def is_running():
        return any(job["state"] == "running" for job in observer.list_jobs())

    with daemon.connect() as observer:
        with daemon.connect() as client:
            model = load_slow_second_segment(client)
            future = model.submit(x)
            wait_until(is_running)
            future.cancel()
            with pytest.raises(convd.Error, match="cancelled"):
                future.result()
            with pytest.raises(convd.Error, match="deadline"):
                model(x, deadline=0.05)
            future = model.submit(x)
            wait_until(is_running)
        wait_until(lambda: observer.status()["client_bytes"] == 0)


def test_values_between_segments_count_against_the_quota(start_daemon):
    with start_daemon(config="[defaults]\nmemory = 32M\n").connect() as client:
        graph = convd.Graph()
        expanded = graph.node("expand", graph.input([1]), graph.input([1], dtype="int64"))
        model = client.load_graph(graph, add_prefix(graph, expanded))
        with pytest.raises(convd.Error, match="an intermediate value"):
            model(np.float32([2]), make_integers(1 << 24))
        np.testing.assert_array_equal(model(np.float32([2]), make_integers(5)), [2, 2])


def test_protocol_returns_dynamic_outputs(daemon, local_client):
    load_reshape_model(local_client, "reshape")
    raw_client = RawClient(daemon)
    info = raw_client.call(open={"name": "reshape"}).graph
    assert info.dynamic_shapes
    shapes = [{"shape": [6]}, {"shape": [2]}]
    described = raw_client.call(describe_graph={"graph": info.graph, "inputs": shapes}).graph
    assert described.dynamic_shapes and described.outputs[0].unknown_rank

    def run_with_rows(row_count):
        ones = {"shape": [row_count * 2], "strides": [0], "data": np.float32(1).tobytes()}
        shape = {"shape": [2], "data": make_integers(-1, 2).tobytes()}
        inputs = [{"dtype": pb.DTYPE_F32, **ones}, {"dtype": pb.DTYPE_I64, **shape}]
        job = {"operation": pb.OPERATION_GRAPH, "graph": info.graph, "inputs": inputs}
        return raw_client.call(run=job).results[0].out

    small, large = run_with_rows(3), run_with_rows(1 << 20)
    twos = np.full(6, 2, np.float32).tobytes()
    assert (small.shape, small.data, small.arena) == ([3, 2], twos, 0)
    assert (large.shape, large.data) == ([1 << 20, 2], b"")
    tail = {"arena": large.arena, "offset": (8 << 20) - len(twos), "bytes": len(twos)}
    assert raw_client.call(read=tail).data == twos
    raw_client.close()
    local_client.delete("reshape")


def test_explain_lists_the_first_segment(local_client):
    layers = load_prefix_model(local_client).explain(make_ramp(20))
    names = {layer["name"] for layer in layers}
    assert "doubled" in names and not names & {"shifted", "last"}


@pytest.mark.parametrize("source", ["shape", "input", "data"])
def test_if_lowers_only_the_chosen_branch(local_client, source):
    """Each branch is invalid for the other's input, and the second has two segments."""
    graph = convd.Graph()
    x, is_square = graph.input([-1]), graph.input([], dtype="bool")
    if source == "shape":
        is_square = graph.node("equal", graph.node("shape", x), [4])
    elif source == "data":
        is_square = graph.node("equal", graph.node("slice", x, [0], [1]), 0.0)
    square = graph.node("reshape", x, [2, 2])
    prefix = add_prefix(graph, graph.node("add", x, np.zeros(5, np.float32)))
    outputs = [graph.operator("If", is_square, *pair) for pair in [(square, prefix), (x, prefix)]]
    model = local_client.load_graph(graph, outputs)
    for values, expected in [([0, 1, 2, 3], [[0, 1], [2, 3]]), ([2, 5, 6, 7, 8], [2, 5])]:
        first, second = model(np.float32(values), np.array(len(values) == 4))
        np.testing.assert_array_equal(first, expected)
        np.testing.assert_array_equal(second, values if len(values) == 4 else expected)


def test_nested_conditions(local_client):
    graph = convd.Graph()
    x, outer = graph.input([-1]), graph.input([1], dtype="bool")
    matrix = graph.node("reshape", x, [2, -1])
    inner = graph.node("equal", graph.node("slice", graph.node("shape", matrix), [1], [2]), [2])
    branches = graph.node("matmul", matrix, matrix), graph.node("reshape", matrix, [3, 2])
    model = local_client.load_graph(
        graph, graph.operator("If", outer, graph.operator("If", inner, *branches), x)
    )
    assert model(make_ramp(4), np.array([True])).tolist() == [[2, 3], [6, 11]]
    assert model(make_ramp(6), np.array([True])).shape == (3, 2)
    assert model(make_ramp(5), np.array([False])).shape == (5,)


def test_invalid_conditions(local_client):
    graph = convd.Graph()
    x = y = graph.input([-1])
    model = local_client.load_graph(graph, graph.operator("If", x, x, x))
    with pytest.raises(convd.Error, match=r"condition of If is float32 \[2\]"):
        model(make_ramp(2))
    condition = graph.node("equal", graph.node("shape", x), [1])
    for _ in range(33):
        y = graph.operator("If", condition, y, x)
    with pytest.raises(convd.Error, match="limit is 32 nested conditions"):
        local_client.load_graph(graph, y)
