"""Ordering, cancellation, deadlines and shares, checked by work done and not by wall time."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
from daemon_process import wait_until
from raw_client import (
    NEEDS_EMULATOR,
    RequestError,
    decode_array,
    get_error_code,
    make_arena_operand,
    make_copy_job,
    make_inline_operand,
    make_long_running_job,
    make_matmul_job,
    make_ones_operand,
    make_slow_job,
)

TOKENS = {"light": "l" * 32, "heavy": "h" * 32}


def test_short_job_overtakes_long_running_jobs(daemon, connect_raw):
    for _ in range(8):
        busy_client = connect_raw(daemon)
        busy_client.call(submit=make_long_running_job(id=1))
        busy_client.call(submit=make_long_running_job(id=2))
    client = connect_raw(daemon)
    client.assert_serving()
    assert (client.run(make_slow_job()) == 4096).all()


def test_chained_resident_jobs_complete_in_order(daemon, connect_raw, transport):
    client = connect_raw(daemon, transport)
    tensor = client.call(submit=make_slow_job(id=1, resident=True)).tensor.tensor
    for job in range(2, 12):
        doubling_job = make_matmul_job(
            {"tensor": tensor}, make_inline_operand(2 * np.eye(16)), priority=job, id=job
        )
        previous, tensor = (
            tensor,
            client.call(submit={**doubling_job, "resident": True}).tensor.tensor,
        )
        client.call(release=[previous])
    assert (client.download(tensor) == 4096 * 2**10).all()
    assert list(client.collect(*range(1, 12))) == list(range(1, 12))


def test_jobs_sharing_arena_are_sequentially_consistent(daemon, connect_raw):
    client, rng = connect_raw(daemon), random.Random(1)
    arena, memory = client.create_shared_arena(4 * 8 * 256)
    memory[:] = expected = np.arange(memory.size, dtype=np.float32)
    for job in range(1, 101):
        source, target = (256 * block for block in rng.sample(range(8), 2))
        fields = {
            "out": make_arena_operand(arena, [16, 16], 4 * target),
            "priority": rng.randint(-3, 3),
        }
        if rng.random() < 0.2:
            client.call(submit=make_slow_job(16, 4096 + job, id=job, **fields))
            expected[target : target + 256] = 4096 + job
        else:
            client.call(
                submit=make_copy_job(
                    make_arena_operand(arena, [16, 16], 4 * source), id=job, **fields
                )
            )
            expected[target : target + 256] = expected[source : source + 256]
    client.collect(*range(1, 101))
    np.testing.assert_array_equal(memory, expected)


def test_cancelling_blocked_job_keeps_others_in_order(daemon, connect_raw):
    client = connect_raw(daemon)
    arena = client.call(create_arena={"bytes": 1 << 20}).arena
    client.call(submit=make_long_running_job(id=1, out=make_arena_operand(arena, [512, 512])))
    for job in (2, 3):
        client.call(
            submit=make_copy_job(make_ones_operand(4), id=job, out=make_arena_operand(arena, [4]))
        )
    client.call(cancel={"job": 2, "discard": True})
    assert not client.call(wait={"timeout_ms": 50}).results
    client.call(cancel={"job": 1})
    assert [get_error_code(result) for result in client.collect(1, 3).values()] == [
        "cancelled",
        "ok",
    ]


def get_loop_cpu_ns(daemon):
    return int(Path(f"/proc/{daemon.pid}/task/{daemon.pid}/schedstat").read_text().split()[0])


@pytest.mark.parametrize("pattern", ["disjoint outputs", "one output"])
def test_submit_cost_is_independent_of_queue_length(start_daemon, connect_raw, pattern):
    """Compares the loop's CPU time for batches of submits at both ends of a long queue."""
    daemon = start_daemon("--threads", "1", tenant="jobs = 65536", devices=["cpu"])
    client = connect_raw(daemon, token=daemon.token)
    arena = client.call(create_arena={"bytes": 1 << 20}).arena
    client.call(submit=make_long_running_job(id=1, residual=make_arena_operand(arena, [512, 512])))
    batch_costs, batch_size = [], 100
    for first_job in range(2, 10_000, batch_size):
        start_ns, frames = get_loop_cpu_ns(daemon), []
        for job in range(first_job, first_job + batch_size):
            out = make_arena_operand(arena, [1], 4 * job if pattern == "disjoint outputs" else 0)
            deadline_us = (1000 + job % 3) * 10**6
            frames.append(
                client.encode_frame(
                    submit=make_copy_job(
                        make_ones_operand(1), id=job, out=out, deadline_us=deadline_us
                    )
                )
            )
        client.socket.sendall(b"".join(frames))
        for _ in frames:
            client.receive()
        batch_costs.append(get_loop_cpu_ns(daemon) - start_ns)
    assert np.median(batch_costs[-10:]) < 4 * np.median(batch_costs[:10])


def test_cancellation_propagates_to_dependent_jobs(daemon, connect_raw):
    client = connect_raw(daemon)
    first = tensor = client.call(submit=make_long_running_job(id=1, resident=True)).tensor.tensor
    for job in (2, 3):
        tensor = client.call(
            submit=make_copy_job({"tensor": tensor}, id=job, resident=True)
        ).tensor.tensor
    with pytest.raises(RequestError, match="wait for the job"):
        client.call(publish={"tensor": first, "name": "unfinished"})
    client.call(cancel={"job": 1})
    assert {get_error_code(result) for result in client.collect(1, 2, 3).values()} == {"cancelled"}
    for unwritten in (first, tensor):
        with pytest.raises(RequestError, match="not_found"):
            client.download(unwritten)


def test_cancelled_job_stops_writing(daemon, connect_raw):
    key = os.urandom(16)
    runner, canceller = connect_raw(daemon, client=key), connect_raw(daemon, client=key)
    arena, memory = runner.create_shared_arena(4 << 20)
    runner.send(run=make_slow_job(1024, 1 << 16, id=1, out=make_arena_operand(arena, [1024, 1024])))
    wait_until(lambda: any(job["state"] == "running" for job in canceller.get_status()["jobs"]))
    canceller.call(cancel={"job": 1})
    memory[:] = -1
    with pytest.raises(RequestError, match="cancelled"):
        runner.receive()
    runner.run(make_slow_job())
    assert (memory == -1).all()


def test_deadline_expires_running_queued_and_tiny_jobs(daemon, connect_raw):
    client = connect_raw(daemon)
    jobs = range(1, 41)
    for job in jobs:
        client.call(submit=make_long_running_job(id=job, deadline_us=50_000 - 1000 * job))
    assert {get_error_code(result) for result in client.collect(*jobs).values()} == {
        "deadline_exceeded"
    }
    with pytest.raises(RequestError, match="deadline_exceeded"):
        client.run(make_slow_job(deadline_us=1))
    assert client.run(make_copy_job(make_ones_operand(1), deadline_us=(1 << 64) - 1)) == 1


def test_every_job_ends_exactly_once_under_random_cancellation(start_daemon, connect_raw):
    client, rng = connect_raw(start_daemon()), random.Random(2)
    jobs = range(1, 301)
    for job in jobs:
        fields = {"priority": rng.randint(-2, 2), "deadline_us": rng.choice([0, 0, 2000])}
        client.call(submit=make_slow_job(rng.choice([1, 4, 16]), id=job, **fields))
        if rng.random() < 0.3:
            client.call(cancel={"job": rng.randint(max(1, job - 5), job)})
    for result in client.collect(*jobs).values():
        assert get_error_code(result) in ("ok", "cancelled", "deadline_exceeded")
        assert result.error or (decode_array(result.out) == 4096).all()
    status = client.get_status()
    assert status["jobs_done"] + status["jobs_failed"] == len(jobs)
    assert status["client_bytes"] == 0


def test_high_priority_overtakes_and_low_priority_is_not_starved(start_daemon, connect_raw):
    client = connect_raw(start_daemon("--threads", "2"))
    for job in range(1, 21):
        client.call(submit=make_long_running_job(id=job))
    client.call(submit=make_slow_job(id=21, priority=1))
    client.call(submit=make_slow_job(4, id=22, priority=-5))
    assert {get_error_code(result) for result in client.collect(21, 22).values()} == {"ok"}


def test_higher_priority_gets_most_device_time(start_daemon, connect_raw):
    client = connect_raw(start_daemon("--threads", "2", devices=["cpu"]))
    # Job 100 reads the outputs of all other jobs, so they start together when it is cancelled.
    arena = client.call(create_arena={"bytes": 1 << 20}).arena
    client.call(
        submit=make_long_running_job(id=100, residual=make_arena_operand(arena, [512, 512]))
    )
    for job in range(1, 41):
        out = make_arena_operand(arena, [16, 16], 1024 * job)
        client.call(submit=make_slow_job(id=job, priority=10 * (job > 20), out=out))
    client.call(cancel={"job": 100})
    order = [job for job in client.collect(100, *range(1, 41)) if job != 100]
    assert sum(job > 20 for job in order[:20]) >= 15


@pytest.mark.parametrize(
    ("device", "connections"),
    [
        ("cpu", (1, 1)),
        ("cpu", (6, 1)),
        pytest.param("emulator", (1, 1), marks=NEEDS_EMULATOR),
        pytest.param("emulator", (6, 1), marks=[NEEDS_EMULATOR, pytest.mark.full]),
    ],
)
def test_device_share_follows_weight_not_connection_count(
    start_daemon, connect_raw, connections, device
):
    config = "".join(f"[tenant {name}]\ntoken = {token}\n" for name, token in TOKENS.items())
    daemon = start_daemon(config=config + "weight = 3\n", devices=[device])
    # The job has short tasks, and outlasts the test.
    job = make_slow_job(4096, 1 << 13 if device == "cpu" else 1 << 7, resident=True)
    for token, count in zip(TOKENS.values(), connections, strict=True):
        for _ in range(count):
            connect_raw(daemon, token=token).call(submit={**job, "id": 1})
    administrator = connect_raw(daemon)

    def get_device_times():
        times = {t["name"]: t["device_us"] for t in administrator.get_status()["tenants"]}
        return np.array([times[name] for name in TOKENS])

    wait_until(lambda: get_device_times().min() > 10_000)
    before = get_device_times()
    # On a loaded machine the shares converge slowly, so this polls until they do.
    wait_until(
        lambda: (
            (used := get_device_times() - before).sum() > 400_000
            and abs(used[1] / used[0] / 3 - 1) < 0.1
        ),
        "shares of 1:3",
    )


def test_new_client_is_not_delayed_by_earlier_usage(start_daemon, connect_raw):
    daemon = start_daemon("--threads", "2")
    old_client, new_client = connect_raw(daemon), connect_raw(daemon)

    def get_total_device_us():
        return sum(tenant["device_us"] for tenant in old_client.get_status()["tenants"])

    wait_until(lambda: old_client.run(make_slow_job(32)).all() and get_total_device_us() > 300_000)
    # The tasks are short, because the new client waits for those in progress.
    old_client.call(submit=make_slow_job(4096, 1 << 13, id=1, resident=True))
    before = get_total_device_us()
    new_client.run(make_slow_job(8))
    assert get_total_device_us() - before < 200_000
