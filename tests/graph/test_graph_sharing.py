"""Ownership, quotas and scheduling of graphs, and batching of jobs across clients."""

import contextlib
import signal
import sqlite3

import numpy as np
import pytest
from daemon_process import wait_until
from graph_builder import GraphBuilder, assert_close, make_graph_job, upload_through_arena
from raw_client import (
    NEEDS_EMULATOR,
    RequestError,
    get_error_code,
    make_inline_operand,
    make_long_running_job,
    make_matmul_job,
    make_ones_operand,
    pb,
    wait_for_status,
)
from reference import assert_matches

OTHER_TOKEN = "o" * 32


@pytest.fixture
def private_daemon(start_daemon):
    return start_daemon(config=f"[tenant other]\ntoken = {OTHER_TOKEN}\nmemory = 16M\n")


def create_small_network(client, seed=0):
    builder = GraphBuilder(client, seed)
    y = builder.conv(
        builder.activation(builder.conv(builder.input(1, 16, 8, 8, is_dynamic=True), 32)), 32
    )
    return builder, y, builder.create(y)


def test_retained_graph_is_only_for_its_tenant_and_seals_the_connection(
    private_daemon, connect_raw
):
    parent_key, holder_key = b"p" * 16, b"h" * 16
    builder, _, graph = create_small_network(
        connect_raw(private_daemon, token=private_daemon.token, client=parent_key)
    )
    holder = connect_raw(private_daemon, token=private_daemon.token, client=holder_key)
    holder.call(retain_graphs={"holder": parent_key, "graphs": [graph, graph, graph + 99]})
    builder.client.call(goodbye={})
    with pytest.raises(RequestError, match="permission_denied"):
        holder.get_status()

    child, other_tenant = (
        connect_raw(private_daemon, token=private_daemon.token),
        connect_raw(private_daemon, token=OTHER_TOKEN),
    )
    assert (
        len(child.call(open={"holders": [parent_key, holder_key], "graph": graph}).graph.version)
        == 32
    )
    for client, key in ((other_tenant, holder_key), (child, parent_key), (child, b"short")):
        with pytest.raises(RequestError, match="not_found"):
            client.call(open={"holders": [key], "graph": graph})


def test_named_graph_outlives_its_client_and_can_be_shared(private_daemon, connect_raw):
    builder, y, graph = create_small_network(
        connect_raw(private_daemon, token=private_daemon.token)
    )
    builder.client.call(publish={"tensor": graph, "name": "hidden"})
    builder.client.call(publish={"tensor": graph, "name": "model", "shared": True})
    builder.client.close()
    other_tenant, owner = (
        connect_raw(private_daemon, token=OTHER_TOKEN),
        connect_raw(private_daemon, token=private_daemon.token),
    )
    with pytest.raises(RequestError, match="not_found"):
        other_tenant.call(open={"name": "hidden", "tenant": "test"})
    opened = other_tenant.call(open={"name": "model", "tenant": "test"}).graph
    assert opened.inputs[0].shape == [-1] * 4
    with pytest.raises(RequestError, match="permission_denied"):
        other_tenant.call(publish={"tensor": opened.graph, "name": "mine"})
    assert [name["kind"] for name in owner.get_status()["names"]] == ["graph"] * 2

    for name in ("hidden", "model"):
        owner.call(unpublish={"name": name})
    assert_close(other_tenant.run(make_graph_job(opened.graph, *builder.inputs)), y.array)
    other_tenant.call(release=[opened.graph])
    wait_for_status(owner, client_bytes=0)


def test_identical_published_graphs_are_deduplicated(private_daemon, connect_raw):
    client_bytes = []
    for client in [connect_raw(private_daemon) for _ in range(4)]:
        builder, y, graph = create_small_network(client)
        client.call(publish={"tensor": graph, "name": "model", "exclusive": True})
        assert_close(client.run(make_graph_job(graph, *builder.inputs)), y.array)
        client_bytes.append(client.get_status()["client_bytes"])
    assert client_bytes[-1] - client_bytes[0] < 4096
    with pytest.raises(RequestError, match="already_exists: a different graph"):
        client.call(
            publish={
                "tensor": create_small_network(client, 1)[2],
                "name": "model",
                "exclusive": True,
            }
        )


def test_run_counts_against_the_quota(private_daemon, connect_raw):
    builder = GraphBuilder(connect_raw(private_daemon, token=OTHER_TOKEN))
    x = builder.input(1, 1, 2, 2, is_dynamic=True)
    graph = builder.create(builder.mean(builder.conv(x, 64, 1), [2, 3]))
    with pytest.raises(RequestError, match="quota_exceeded"):
        builder.client.run(make_graph_job(graph, make_ones_operand(1, 1, 512, 512)))
    assert builder.client.run(make_graph_job(graph, make_ones_operand(1, 1, 32, 32))).shape == (
        1,
        64,
        1,
        1,
    )


def test_job_that_mismatches_graph_is_rejected(private_daemon, connect_raw):
    builder = GraphBuilder(connect_raw(private_daemon))
    client, graph = builder.client, builder.create(builder.unary("tanh", builder.input(2, 3)))
    for job, message in [
        (make_graph_job(graph), "takes 1 input"),
        (make_graph_job(graph, make_ones_operand(2, 4)), r"shape \[2, 4\], but needs \[2, 3\]"),
        (
            make_graph_job(graph, {**make_ones_operand(2, 3), "dtype": "DTYPE_I32"}),
            "the input is int32",
        ),
        (make_graph_job(graph, make_ones_operand(2, 3), stride=[2]), "takes no geometry"),
        (
            make_graph_job(graph, make_ones_operand(2, 3), options={"plan": "gemm"}),
            "none can be forced",
        ),
        (make_graph_job(graph + 1, make_ones_operand(2, 3)), "not_found"),
    ]:
        with pytest.raises(RequestError, match=message):
            client.run(job)


def test_long_graph_run_is_preemptible_and_cancellable(private_daemon, connect_raw):
    builder = GraphBuilder(connect_raw(private_daemon))
    x = builder.input(1, 1, is_dynamic=True)
    for _ in range(2000):
        x = builder.node("matmul", 0, x, x)
    graph = builder.create(builder.node("mean", 0, x))
    builder.client.call(submit=make_graph_job(graph, make_ones_operand(2048, 2048), id=1))
    builder.client.call(release=[graph])
    small_builder, y, other_graph = create_small_network(
        connect_raw(private_daemon, token=OTHER_TOKEN)
    )
    assert_close(
        small_builder.client.run(make_graph_job(other_graph, *small_builder.inputs)), y.array
    )
    builder.client.call(cancel={"job": 1})
    assert get_error_code(builder.client.collect(1)[1]) == "cancelled"


def test_packing_filters_counts_against_the_tenants_share(private_daemon, connect_raw):
    builder, _, graph = create_small_network(connect_raw(private_daemon, token=OTHER_TOKEN))

    def get_device_us():
        return next(
            t["device_us"] for t in builder.client.get_status()["tenants"] if t["name"] == "other"
        )

    before = get_device_us()
    builder.describe(graph)
    assert get_device_us() > before


def test_packing_does_not_wait_behind_a_clients_own_jobs(private_daemon, connect_raw):
    """Otherwise one client could block a shared graph for all others."""
    builder, y, graph = create_small_network(
        connect_raw(private_daemon, token=private_daemon.token)
    )
    builder.client.call(publish={"tensor": graph, "name": "model", "shared": True})
    for job in range(1, 9):
        builder.client.call(submit=make_long_running_job(id=job, priority=100))
    builder.client.send(submit=make_graph_job(graph, *builder.inputs, id=9))
    other_tenant = connect_raw(private_daemon, token=OTHER_TOKEN)
    opened = other_tenant.call(open={"name": "model", "tenant": "test"}).graph
    assert_close(other_tenant.run(make_graph_job(opened.graph, *builder.inputs)), y.array)


def test_packing_has_no_priority_over_the_tenants_other_jobs(start_daemon, connect_raw):
    """The other client's job gets 81 times the share, so the packing lasts long enough to list."""
    daemon = start_daemon("--threads", "1", devices=["cpu"])
    builder, other = GraphBuilder(connect_raw(daemon)), connect_raw(daemon)
    x = builder.input(1, 512, 8, 8)
    for _ in range(8):
        w = builder.client.copy_to_tensor(make_ones_operand(512, 512, 3, 3))
        x = builder.node(
            "conv", 0, x, builder.node("constant", 0, constant={"tensor": w}), pad_same=True
        )
    graph = builder.create(x)
    other.call(submit=make_long_running_job(id=1, priority=10))
    builder.client.send(describe_graph={"graph": graph, "inputs": [{"shape": [1, 512, 8, 8]}]})
    jobs = wait_until(lambda: len(jobs := other.get_status()["jobs"]) == 2 and jobs, "the packing")
    assert sorted(job["priority"] for job in jobs) == [0, 10]
    other.close()
    assert builder.client.receive().graph.nodes == len(builder.nodes)


def test_tuning_a_layer_changes_the_plan_of_a_graph_in_use(start_daemon, connect_raw):
    daemon = start_daemon(devices=["cpu"])
    a, b = (make_inline_operand(np.ones(shape, np.float32)) for shape in [(60, 300), (300, 200)])
    tune_request = {"job": make_matmul_job(a, b), "resident_b": True, "budget_ms": 20}
    connect_raw(daemon).call(tune=tune_request)
    daemon.kill()
    (path,) = daemon.cache_dir.glob("*.sqlite")
    with contextlib.closing(sqlite3.connect(path)) as store, store:
        store.execute("UPDATE choices SET plan = 'naive'")
    daemon.start()

    builder = GraphBuilder(connect_raw(daemon))
    x, w = builder.input(60, 300), builder.constant(300, 200)
    graph = builder.create(builder.node("matmul", x.array @ w.array, x, w))
    assert builder.describe(graph, layers=True).layers[0].plan == "naive"
    builder.client.call(tune=tune_request)
    assert "naive" not in builder.describe(graph, layers=True).layers[0].plan
    assert_close(builder.client.run(make_graph_job(graph, *builder.inputs)), x.array @ w.array)


def run_merged(daemon, connect_raw, make_job, inputs):
    """Submits one input per client until some jobs are merged. Returns the outputs of that
    round, and the outputs of the same jobs run individually."""
    clients = [connect_raw(daemon) for _ in inputs]
    handles = [client.call(open={"name": "weights"}) for client in clients]
    before = clients[0].get_status()["jobs_merged"]

    def run_round():
        # On a busy machine each job could end before the next was sent.
        daemon.process.send_signal(signal.SIGSTOP)
        for client, opened, x in zip(clients, handles, inputs, strict=True):
            client.send(submit={**make_job(opened, x), "id": 1})
        daemon.process.send_signal(signal.SIGCONT)
        for client in clients:
            client.receive()
        outputs = [client.collect(1)[1].out.data for client in clients]
        return clients[0].get_status()["jobs_merged"] > before and outputs

    outputs = wait_until(run_round, "a merged job")
    individual_outputs = [clients[0].run(make_job(handles[0], x)).tobytes() for x in inputs]
    return outputs, individual_outputs


def make_inputs_with_nan(rng, *shape):
    inputs = rng.standard_normal((7, *shape), np.float32)
    inputs[2], inputs[4].flat[0] = np.nan, np.inf
    return inputs


@pytest.mark.parametrize("isa", ["", "avx2", "generic"])
@pytest.mark.parametrize("solver", ["gemm", "unpacked"])
@pytest.mark.parametrize("shape", [(1, 2048, 1100), (3, 8192, 270), (9, 2048, 1100)])
def test_merged_matmuls_are_bitwise_equal_to_individual_ones(
    start_daemon, connect_raw, isa, solver, shape
):
    rows, terms, columns = shape
    daemon = start_daemon(devices=["cpu"], env={"CONVD_ISA": isa})
    client, rng = connect_raw(daemon), np.random.default_rng(0)
    tensor = upload_through_arena(client, rng.standard_normal((terms, columns), np.float32))
    client.call(publish={"tensor": tensor, "name": "weights"})

    def make_job(opened, x):
        b = {"tensor": opened.tensor.tensor}
        return make_matmul_job(
            make_inline_operand(x),
            b,
            activation={"kind": "ACTIVATION_SILU"},
            options={"plan": solver},
        )

    merged_outputs, individual_outputs = run_merged(
        daemon, connect_raw, make_job, make_inputs_with_nan(rng, rows, terms)
    )
    assert merged_outputs == individual_outputs


@pytest.mark.parametrize("device", ["cpu", pytest.param("emulator", marks=NEEDS_EMULATOR)])
def test_convolutions_of_several_clients_are_merged(start_daemon, connect_raw, device):
    daemon = start_daemon(devices=[device], env={"CONVD_EMULATOR": "large_card=1"})
    client, rng = connect_raw(daemon), np.random.default_rng(0)
    channels = 512 if device == "cpu" else 24
    w = rng.standard_normal((channels, channels, 3, 3), np.float32)
    client.call(publish={"tensor": upload_through_arena(client, w), "name": "weights"})
    inputs = make_inputs_with_nan(rng, 1, channels, 6, 6)

    def make_job(opened, x):
        return {
            "operation": pb.OPERATION_CONV,
            "a": make_inline_operand(x),
            "b": {"tensor": opened.tensor.tensor},
        }

    merged_outputs, individual_outputs = run_merged(daemon, connect_raw, make_job, inputs)
    assert merged_outputs == individual_outputs or device != "cpu"
    for x, y in zip(inputs, merged_outputs, strict=True):
        assert_matches(np.frombuffer(y, np.float32).reshape(1, channels, 4, 4), "conv", x, w)


def publish_classifier(client):
    builder = GraphBuilder(client)
    x = builder.reshape(builder.conv(builder.input(1, 3, 8, 8), 32), [1, -1])
    y = builder.softmax(builder.linear(builder.activation(builder.linear(x, 1100)), 10), 1)
    graph = builder.create(y)
    assert_close(client.run(make_graph_job(graph, *builder.inputs)), y.array)
    client.call(publish={"tensor": graph, "name": "weights"})
    return builder, graph


def test_merged_graph_runs_are_bitwise_equal_to_individual_ones(start_daemon, connect_raw):
    daemon = start_daemon(devices=["cpu"])
    builder, _ = publish_classifier(connect_raw(daemon))
    assert builder.client.get_status()["jobs_merged"] == 0
    inputs = make_inputs_with_nan(builder.rng, 1, 3, 8, 8)
    merged_outputs, individual_outputs = run_merged(
        daemon, connect_raw, lambda opened, x: make_graph_job(opened.graph.graph, x), inputs
    )
    assert merged_outputs == individual_outputs


def test_jobs_that_wait_to_be_merged_can_be_cancelled(start_daemon, connect_raw):
    daemon = start_daemon(devices=["cpu"])
    builder, graph = publish_classifier(connect_raw(daemon))
    expected, busy_client = (
        builder.client.run(make_graph_job(graph, *builder.inputs)).tobytes(),
        connect_raw(daemon),
    )
    busy_client.call(submit=make_long_running_job(id=1, priority=100))
    jobs = range(1, 41)
    for job in jobs:
        builder.client.call(submit=make_graph_job(graph, *builder.inputs, id=job, priority=-100))
        if job % 2 == 0:
            builder.client.call(cancel={"job": job})
    busy_client.close()
    for job, result in builder.client.collect(*jobs).items():
        assert result.out.data == expected or (
            job % 2 == 0 and get_error_code(result) == "cancelled"
        )
