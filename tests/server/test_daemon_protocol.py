"""The behavior that convd.proto specifies for third-party clients."""

import os

import numpy as np
import pytest
from raw_client import (
    MIB,
    RequestError,
    decode_array,
    get_error_code,
    make_arena_operand,
    make_copy_job,
    make_inline_operand,
    make_long_running_job,
    make_matmul_job,
    make_ones_operand,
    pb,
)


def test_single_request_runs_job(daemon, connect_raw, transport):
    connect_raw(daemon, transport, client=b"").assert_serving()


@pytest.mark.parametrize(
    ("request_fields", "error_pattern"),
    [
        ({"version": 2}, "protocol: .*version 2"),
        ({"message": b"\xff" * 9}, "protocol: .*not a convd.Request"),
        ({"message": b"\x08\x01" * MIB}, "protocol: .*too many fields"),
        ({"message": b"\x08\x01\xfa\x07\x00"}, "unsupported"),
        ({"message": b"\x08\x01\x4a\x03\xf8\x07\x01"}, "unsupported: the job has a field"),
        ({"message": bytes(5 * MIB)}, "protocol: .*at most 4259840 bytes"),
        ({"client": b"short"}, "invalid_argument: a client key"),
        ({"id": 1, "lane": 256}, "invalid_argument: lane"),
        ({"run": {}}, "invalid_argument: conv: the operation needs x"),
        ({"run": {"operation": 99}}, "invalid_argument: .*operation 99"),
        ({"run": make_copy_job({"shape": [1]})}, "invalid_argument: x has no dtype"),
        ({"run": make_copy_job({**make_ones_operand(1), "dtype": 99})}, "invalid_argument"),
        (
            {"run": make_copy_job(make_ones_operand(*[1] * 9))},
            "invalid_argument: copy: x has 9 axes",
        ),
        (
            {"run": make_copy_job({**make_ones_operand(2, 2), "strides": [0]})},
            "2 axes but 1 strides",
        ),
        (
            {"run": make_copy_job({**make_inline_operand([1, 2]), "shape": [3]})},
            "bytes 0 to 12, but its data has 8",
        ),
        (
            {"run": make_copy_job({**make_inline_operand([1, 2]), "shape": [1]})},
            "bytes 0 to 4, but its data has 8",
        ),
        ({"run": make_copy_job(make_ones_operand(2 * MIB))}, "invalid_argument: the output has"),
        (
            {"run": make_copy_job(make_ones_operand(1), out=make_inline_operand([0]))},
            "out must be in an arena",
        ),
        (
            {"run": make_copy_job(make_ones_operand(1, 1, 1), out_layout=pb.LAYOUT_ANY)},
            "only a resident result",
        ),
        ({"run": make_copy_job(make_ones_operand(1), priority=101)}, "invalid_argument: priority"),
        (
            {"run": make_copy_job(make_ones_operand(1), options={"device": "abacus\n"})},
            r'not_found: .*"abacus\?"',
        ),
        (
            {"run": make_copy_job(make_ones_operand(1), options={"plan": "x" * 200})},
            "at most 127 bytes",
        ),
        (
            {"run": make_copy_job(make_ones_operand(1), options={"plan": "x" + "é" * 63})},
            "invalid_argument",
        ),
        (
            {
                "run": {
                    "a": make_ones_operand(1, 1, 1),
                    "b": make_ones_operand(1, 1, 1),
                    "stride": [1] * 9,
                }
            },
            "stride",
        ),
        ({"submit": make_copy_job(make_ones_operand(1))}, "submit needs a job id"),
        ({"cancel": {"job": 5}}, "not_found"),
        ({"create_arena": {}}, "at least one byte"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_keeps_connection_open(daemon, connect_raw, request_fields, error_pattern):
    client = connect_raw(daemon)
    with pytest.raises(RequestError, match=error_pattern):
        client.call(**request_fields)
    client.assert_serving()


@pytest.mark.parametrize(
    ("shape", "offset", "strides", "error_pattern"),
    [
        ([1025], 0, [], "spans bytes 0 to 4100, but its arena has 4096"),
        ([1], 4096, [], "spans bytes 4096 to 4100"),
        ([2], 0, [-1], "spans bytes -4 to 4"),
        ([2], 0, [1 << 39], "its arena has 4096"),
        ([2], 0, [-(1 << 63)], "reach past"),
        ([1], 2, [], "multiple of 4"),
        ([1], (1 << 64) - 4, [], "offset"),
    ],
)
def test_operand_outside_arena_is_rejected(
    daemon, connect_raw, shape, offset, strides, error_pattern
):
    client = connect_raw(daemon)
    operand = make_arena_operand(
        client.create_shared_arena(4096)[0], shape, offset, strides=strides
    )
    for job in (make_copy_job(operand), make_copy_job(make_ones_operand(*shape), out=operand)):
        with pytest.raises(RequestError, match=f"invalid_argument: .*{error_pattern}"):
            client.run(job)


def test_output_may_adjoin_but_not_overlap_operand(daemon, connect_raw):
    client = connect_raw(daemon)
    arena, memory = client.create_shared_arena(4096)
    memory[:4] = [1, 2, 3, 4]
    reversed_operand = make_arena_operand(arena, [4], 12, strides=[-1])
    with pytest.raises(RequestError, match="out overlaps x"):
        client.call(run=make_copy_job(reversed_operand, out=make_arena_operand(arena, [4], 12)))
    client.call(run=make_copy_job(reversed_operand, out=make_arena_operand(arena, [4], 16)))
    assert memory[:9].tolist() == [1, 2, 3, 4, 4, 3, 2, 1, 0]


def test_inline_operand_accepts_strides(daemon, connect_raw):
    operand = {**make_inline_operand(range(8)), "shape": [3], "strides": [-2], "offset": 24}
    assert connect_raw(daemon).run(make_copy_job(operand)).tolist() == [6, 4, 2]


def test_large_tensor_is_transferred_in_chunks(daemon, connect_raw, transport):
    client, data = (
        connect_raw(daemon, transport),
        np.arange(3 * MIB // 2, dtype=np.float32).tobytes(),
    )
    source, target = (client.call(create_arena={"bytes": len(data)}).arena for _ in range(2))
    offsets, shape = range(0, len(data), pb.CHUNK_BYTES), [len(data) // 4]
    for offset in offsets:
        client.call(write={"arena": source, "offset": offset, "data": data[offset : offset + MIB]})
    tensor = client.copy_to_tensor(make_arena_operand(source, shape))
    client.call(
        run=make_copy_job({"tensor": tensor}, out=make_arena_operand(target, shape)),
        release=[source],
    )
    chunks = [client.call(read={"arena": target, "offset": o, "bytes": MIB}).data for o in offsets]
    assert b"".join(chunks) == data

    for offset, size in [(len(data), 1), ((1 << 64) - 1, 2), (0, 5 * MIB)]:
        with pytest.raises(RequestError, match="invalid_argument: a chunk"):
            client.call(read={"arena": target, "offset": offset, "bytes": size})
    with pytest.raises(RequestError, match="not_found"):
        client.call(write={"arena": source, "data": b"x"})
    client.call(goodbye={})


def test_fragmented_and_pipelined_frames_are_parsed(daemon, connect_raw):
    client = connect_raw(daemon)
    for byte in client.encode_frame(run=make_copy_job(make_inline_operand([7]))):
        client.socket.send(bytes([byte]))
    assert decode_array(client.receive().results[0].out).tolist() == [7]
    client.socket.sendall(b"".join(client.encode_frame(hello={}) for _ in range(3000)))
    assert all(client.receive().welcome.devices for _ in range(3000))


def test_connections_with_same_key_share_handles_until_last_closes(daemon, connect_raw):
    key = os.urandom(16)
    first, second = connect_raw(daemon, client=key), connect_raw(daemon, client=key)
    instance = second.call(hello={}).instance
    tensor = first.upload([1, 2])
    first.close()
    assert second.download(tensor).tolist() == [1, 2]
    second.close()
    connect_raw(daemon).assert_serving()
    with pytest.raises(RequestError, match="client_lost"):
        connect_raw(daemon, client=key, instance=instance).download(tensor)


def test_each_result_is_delivered_once(daemon, connect_raw, transport):
    client = connect_raw(daemon, transport)
    jobs = range(1, 201)
    for job in jobs:
        client.call(
            submit=make_matmul_job(make_inline_operand([[job]]), make_inline_operand([[2]]), id=job)
        )
    with pytest.raises(RequestError, match="already_exists"):
        client.call(submit=make_copy_job(make_ones_operand(1), id=1))
    assert all(decode_array(r.out) == 2 * job for job, r in client.collect(*jobs).items())
    assert not client.call(wait={"timeout_ms": 5}).results
    assert [get_error_code(r) for r in client.call(wait={"jobs": [1, 1]}).results] == ["not_found"]


def test_large_results_are_split_across_replies(daemon, connect_raw):
    client = connect_raw(daemon)
    for job in (1, 2, 3):
        client.call(submit=make_copy_job(make_ones_operand(pb.MAX_INLINE_BYTES // 4), id=job))
    for _ in range(3):
        [result] = client.call(wait={"timeout_ms": -1}).results
        assert (decode_array(result.out) == 1).all()


def test_new_request_abandons_pending_request(start_daemon, connect_raw):
    client = connect_raw(start_daemon())
    frame = client.encode_frame(run=make_long_running_job(id=1))
    client.socket.sendall(frame + frame)
    assert (
        get_error_code(client.call(wait={"jobs": [1], "timeout_ms": -1}).results[0]) == "not_found"
    )
    status = client.get_status()
    assert (status["jobs_failed"], status["client_bytes"]) == (1, 0)
