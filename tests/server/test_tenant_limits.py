"""Each limit is named in its error, applies to one tenant, and clears when resources are freed."""

import numpy as np
import pytest
from daemon_process import wait_until
from raw_client import (
    MIB,
    RequestError,
    make_copy_job,
    make_inline_operand,
    make_long_running_job,
    make_ones_operand,
    make_slow_job,
    pb,
    wait_for_status,
)

MEMORY_QUOTA_ERROR = r"quota_exceeded: .*limit of 8388608; `memory` under \[tenant test\]"


@pytest.fixture
def limited_daemon(start_daemon):
    return start_daemon(tcp=True, tenant="memory = 8M\njobs = 4\nconnections = 3\narenas = 2")


@pytest.fixture
def raw_client(limited_daemon, connect_raw, transport):
    return connect_raw(limited_daemon, transport, token=limited_daemon.token)


def make_operand_of_bytes(size):
    return make_ones_operand(size // 4)


def test_tensors_and_arenas_share_one_limit(limited_daemon, raw_client, connect_raw):
    arena = raw_client.call(create_arena={"bytes": 5 * MIB}).arena
    with pytest.raises(RequestError, match=MEMORY_QUOTA_ERROR):
        raw_client.call(run=make_copy_job(make_operand_of_bytes(5 * MIB), resident=True))
    connect_raw(limited_daemon).call(
        run=make_copy_job(make_operand_of_bytes(20 * MIB), resident=True)
    )
    raw_client.call(
        run=make_copy_job(make_operand_of_bytes(5 * MIB), resident=True), release=[arena]
    )
    with pytest.raises(RequestError, match=MEMORY_QUOTA_ERROR):
        raw_client.call(create_arena={"bytes": 5 * MIB})


def test_results_count_against_quota_until_collected(raw_client):
    for job in (1, 2):
        raw_client.call(submit=make_copy_job(make_operand_of_bytes(3 * MIB), id=job))
    with pytest.raises(RequestError, match=MEMORY_QUOTA_ERROR):
        raw_client.call(submit=make_copy_job(make_operand_of_bytes(3 * MIB), id=3))
    raw_client.collect(1, 2)
    raw_client.call(submit=make_copy_job(make_operand_of_bytes(3 * MIB), id=3))


def test_named_tensor_counts_against_quota_after_disconnect(
    limited_daemon, raw_client, connect_raw
):
    tensor = raw_client.copy_to_tensor(make_operand_of_bytes(5 * MIB))
    raw_client.call(publish={"tensor": tensor, "name": "w"})
    raw_client.call(goodbye={})
    next_client = connect_raw(limited_daemon, token=limited_daemon.token)
    with pytest.raises(RequestError, match=MEMORY_QUOTA_ERROR):
        next_client.call(create_arena={"bytes": 5 * MIB})
    next_client.call(unpublish={"name": "w"})
    next_client.call(create_arena={"bytes": 5 * MIB})


def test_workspace_counts_against_quota_and_jobs_wait_for_it(start_daemon, connect_raw):
    daemon = start_daemon(tenant="memory = 8M", devices=["cpu"])
    raw_client = connect_raw(daemon, token=daemon.token)

    def make_conversion_job(side, **fields):
        """Returns a float16 job whose workspace holds at least x in float32."""
        x, w = make_ones_operand(1, 1, side, side), make_ones_operand(1, 1, 1, 1)
        half = {"dtype": pb.DTYPE_F16, "data": np.float16(1).tobytes()}
        job = {"a": {**x, **half}, "b": {**w, **half}, "stride": [side]}
        return {**job, "options": {"plan": "convert"}, **fields}

    with pytest.raises(RequestError, match=f"{MEMORY_QUOTA_ERROR}") as error:
        raw_client.call(run=make_conversion_job(2048))
    assert "workspace" in str(error.value)
    for job in range(1, 9):
        raw_client.call(submit=make_conversion_job(1100, id=job))
    assert not any(result.error for result in raw_client.collect(*range(1, 9)).values())


def test_packed_filters_count_against_quota(start_daemon, connect_raw):
    raw_client = connect_raw(start_daemon(devices=["cpu"]))
    w = raw_client.upload(np.ones((64, 64, 3, 3)))
    before = raw_client.get_status()["client_bytes"]
    raw_client.run({"a": make_inline_operand(np.ones((1, 64, 14, 14))), "b": {"tensor": w}})
    assert raw_client.get_status()["client_bytes"] >= before + 64 * 64 * 3 * 3 * 4
    raw_client.call(release=[w])
    assert raw_client.get_status()["client_bytes"] == 0


def test_full_queue_rejects_jobs(limited_daemon, raw_client, connect_raw):
    for job in range(1, 5):
        raw_client.call(submit=make_long_running_job(id=job))
    with pytest.raises(RequestError, match=r"queue_full: .*4 jobs; `jobs` under \[tenant test\]"):
        raw_client.call(run=make_slow_job())
    connect_raw(limited_daemon).assert_serving()
    raw_client.call(cancel={"job": 4, "discard": True})
    raw_client.assert_serving()
    raw_client.call(goodbye={})


def test_full_queue_leaves_equal_share_to_other_clients(limited_daemon, raw_client, connect_raw):
    for job in range(1, 5):
        raw_client.call(submit=make_long_running_job(id=job))
    other = connect_raw(limited_daemon, token=limited_daemon.token)
    other.assert_serving()
    for job in (1, 2):
        other.call(submit=make_long_running_job(id=job))
    for client in (raw_client, other):
        with pytest.raises(RequestError, match="queue_full"):
            client.call(submit=make_long_running_job(id=5))
    raw_client.call(goodbye={})


def test_connections_and_leases_are_limited(limited_daemon, connect_raw, transport):
    admitted = [
        connect_raw(limited_daemon, transport, token=limited_daemon.token) for _ in range(3)
    ]
    for raw_client in admitted:
        raw_client.assert_serving()
    extra = connect_raw(limited_daemon, transport, token=limited_daemon.token)
    with pytest.raises(RequestError, match=r"quota_exceeded: .*3 connections; `connections`"):
        extra.assert_serving()
    admitted[0].call(goodbye={})
    admitted[0].close()
    connect_raw(limited_daemon).assert_serving()
    extra.assert_serving()


def test_arenas_are_limited(raw_client):
    for _ in range(2):
        raw_client.call(create_arena={"bytes": 1})
    with pytest.raises(RequestError, match=r"quota_exceeded: .*2 arenas; `arenas`"):
        raw_client.call(create_arena={"bytes": 1})


def test_handles_and_empty_results_count_against_quota(start_daemon, connect_raw):
    daemon = start_daemon(config="[defaults]\nmemory = 1M")
    raw_client = connect_raw(daemon)
    with pytest.raises(RequestError, match=r"`memory` under \[defaults\]"):
        for job in range(1, 5000):
            raw_client.call(submit=make_copy_job(make_ones_operand(0), id=job, resident=True))
    raw_client.close()
    wait_for_status(connect_raw(daemon), client_bytes=0)


def test_lanes_count_against_quota(limited_daemon, connect_raw):
    raw_client, observer = connect_raw(limited_daemon, "tcp"), connect_raw(limited_daemon)
    for lane in range(pb.MAX_LANES):
        raw_client.call(lane=lane, id=1)
    assert observer.get_status()["client_bytes"] > 100_000
    raw_client.call(goodbye={})
    assert observer.get_status()["client_bytes"] == 0


def test_default_limits_leave_capacity_for_other_tenants(daemon, connect_raw):
    status = connect_raw(daemon, "tcp").get_status()
    limits = status["tenants"][0]["limits"]
    assert limits["memory"] <= sum(device["memory_bytes"] for device in status["devices"]) / 2
    assert limits["connections"] <= 4096 and limits["jobs"] <= 4096


def test_unix_user_selects_tenant_unless_token_is_given(start_daemon, connect_raw_as):
    config = "[daemon]\nsocket_mode = 0666\n[tenant alice]\nuser = 61001\n"
    daemon = start_daemon(config=config)
    for user, token, tenant in [
        (61001, "", "alice"),
        (61002, "", "uid:61002"),
        (61001, daemon.token, "test"),
        (0, daemon.token, "test"),
    ]:
        status = connect_raw_as(user, daemon, token=token).get_status()
        assert (status["tenant"], status["administrator"]) == (tenant, False)


def test_only_administrator_sees_other_tenants(limited_daemon, raw_client, connect_raw):
    administrator = connect_raw(limited_daemon)
    for name, owner in [("theirs", administrator), ("mine", raw_client)]:
        owner.call(publish={"tensor": owner.upload([1]), "name": name})
        owner.call(submit=make_long_running_job(id=1))
    status = raw_client.get_status()
    assert [name["name"] for name in status["names"]] == ["mine"]
    assert [job["tenant"] for job in status["jobs"]] == ["test"]
    assert [tenant["name"] for tenant in status["tenants"]] == ["test"]
    status = administrator.get_status()
    assert len(status["names"]) == len(status["jobs"]) == len(status["tenants"]) == 2
    raw_client.call(goodbye={})
    wait_until(lambda: len(administrator.get_status()["jobs"]) == 1)
