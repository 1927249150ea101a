"""Caches are evicted before a request is refused, and the sum over tenants is bounded."""

import contextlib

import numpy as np
import pytest
from daemon_process import wait_until
from graph_builder import GraphBuilder, assert_close, make_graph_job
from metrics_client import MetricsSnapshot, start_daemon_with_metrics
from raw_client import (
    MIB,
    NEEDS_EMULATOR,
    RequestError,
    is_sanitized,
    make_copy_job,
    make_inline_operand,
    make_matmul_job,
    make_ones_operand,
    read_process_status,
)

TOKENS = [letter * 32 for letter in "abcd"]
TENANTS = "".join(f"[tenant {token[0]}]\ntoken = {token}\n" for token in TOKENS)
PROCESS_LIMIT = 384 * MIB


def create_tensor(client, *shape, **fields):
    return client.copy_to_tensor(make_ones_operand(*shape), **fields)


def allocate_until_error(client, kind):
    """Allocates 8 MiB at a time. Returns the handles and the error."""
    handles = []
    with pytest.raises(RequestError) as error:
        for _ in range(PROCESS_LIMIT // MIB):
            if kind == "tensors":
                handles.append(create_tensor(client, 2 * MIB))
            else:
                handles.append(client.call(create_arena={"bytes": 8 * MIB}).arena)
    return handles, error.value


def multiply_by_resident(client, weights, **options):
    """Runs a job that caches a packed form, or a device copy, of a 512 x 512 tensor of ones."""
    rows = 1 if "device" in options else 64
    product = client.run(
        make_matmul_job(make_ones_operand(rows, 512), {"tensor": weights}, options=options)
    )
    assert (product == 512).all()


@pytest.fixture
def start_limited_daemon(daemon, start_daemon):
    if is_sanitized(daemon.pid):
        pytest.skip("sanitizers need terabytes of address space")

    def start(resource="as", config=""):
        wrapper = ["prlimit", f"--{resource}={PROCESS_LIMIT}"]
        config += TENANTS
        return start_daemon("--threads", "2", config=config, wrapper=wrapper, devices=["cpu"])

    return start


def test_packed_filters_are_evicted_for_tensors_arenas_and_other_filters(start_daemon, connect_raw):
    daemon = start_daemon_with_metrics(start_daemon, tenant="memory = 12M", devices=["cpu"])
    client = connect_raw(daemon, token=daemon.token)
    filters = [create_tensor(client, 512, 512) for _ in range(7)]
    for allocate in (
        lambda: create_tensor(client, MIB),
        lambda: client.call(create_arena={"bytes": 4 * MIB}).arena,
    ):
        for weights in filters:
            multiply_by_resident(client, weights, plan="gemm")
        assert client.get_status()["client_bytes"] > 10 * MIB
        client.call(release=[allocate()])
    assert (
        MetricsSnapshot(daemon)("cache_evictions_total")
        == client.get_status()["cache_evictions"]
        > 7
    )
    client.call(release=filters)
    assert client.get_status()["host_used_bytes"] == 0


def test_plans_are_evicted_when_quota_cannot_hold_all_models(start_daemon, connect_raw):
    daemon = start_daemon(tenant="memory = 16M", devices=["cpu"])
    client, models = connect_raw(daemon, token=daemon.token), []
    for seed in range(10):
        builder = GraphBuilder(client, seed)
        y = builder.linear(builder.input(64, 512), 512)
        models.append((make_graph_job(builder.create(y), *builder.inputs), y.array))
    for job, expected in models * 2:
        assert_close(client.run(job), expected)
    assert client.get_status()["cache_evictions"] > 0
    client.call(create_arena={"bytes": 5 * MIB})


@NEEDS_EMULATOR
def test_device_copies_are_evicted_when_the_device_is_full(start_daemon, connect_raw):
    daemon = start_daemon(
        config="[defaults]\nmemory = 1G",
        devices=["cpu", "emulator"],
        env={"CONVD_EMULATOR": "memory_mib=4"},
    )
    client = connect_raw(daemon)
    for _ in range(5):
        weights = create_tensor(client, 512, 512, options={"device": "cpu"})
        multiply_by_resident(client, weights, device="emulator", plan="naive")
    assert client.get_status()["cache_evictions"] >= 2
    assert client.get_status()["devices"][1]["used_bytes"] > 2 * MIB
    client.call(
        run=make_copy_job(
            make_inline_operand(np.ones(MIB // 4)), resident=True, options={"device": "emulator"}
        )
    )


@pytest.mark.parametrize(
    ("resource", "kind"), [("as", "tensors"), ("as", "arenas"), ("data", "tensors")]
)
def test_tenants_with_default_quotas_leave_memory_for_another(
    start_limited_daemon, connect_raw, resource, kind
):
    daemon = start_limited_daemon(resource)
    *clients, new_client = [connect_raw(daemon, token=token) for token in TOKENS]
    assert new_client.get_status()["tenants"][0]["limits"]["memory"] < PROCESS_LIMIT / 2
    for client in clients:
        handles, error = allocate_until_error(client, kind)
        assert handles and error.code == "quota_exceeded"
    assert "for others" in str(error)
    multiply_by_resident(new_client, create_tensor(new_client, 512, 512))
    for client in clients:
        client.assert_serving()


def test_host_budget_bounds_overcommitted_quotas(start_limited_daemon, connect_raw):
    daemon = start_limited_daemon(config="[defaults]\nmemory = 1G\n")
    first, second = (connect_raw(daemon, token=token) for token in TOKENS[:2])
    filters = [create_tensor(first, 512, 512) for _ in range(20)]
    for weights in filters:
        multiply_by_resident(first, weights, plan="gemm")
    arenas, error = allocate_until_error(second, "arenas")
    assert error.code == "out_of_memory" and "budget" in str(error)
    status = first.get_status()
    assert status["client_bytes"] <= status["host_budget_bytes"] < PROCESS_LIMIT
    assert status["tenants"][0]["memory"] < 21 * MIB, "packed filters must be evicted first"
    second.call(release=arenas)
    multiply_by_resident(first, filters[0], plan="gemm")


def test_freed_memory_returns_to_the_system(start_limited_daemon, connect_raw):
    daemon = start_limited_daemon()
    initial_kib = read_process_status(daemon.pid, "VmRSS")
    with contextlib.closing(connect_raw(daemon)) as client:
        allocate_until_error(client, "tensors")
        assert read_process_status(daemon.pid, "VmRSS") > initial_kib + 100 * 1024
    wait_until(
        lambda: read_process_status(daemon.pid, "VmRSS") < initial_kib + 16 * 1024, "the trim"
    )
