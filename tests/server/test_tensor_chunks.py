"""Tensors that are written and read in chunks, with no job."""

import numpy as np
import pytest
from raw_client import (
    MIB,
    NEEDS_EMULATOR,
    RequestError,
    make_copy_job,
    make_long_running_job,
    make_ones_operand,
    pb,
    wait_for_status,
)

UNIT = pb.TENSOR_UNIT_BYTES


@pytest.fixture
def raw_client(start_daemon, connect_raw, transport):
    return connect_raw(start_daemon(tcp=True, devices=["cpu"], tenant="memory = 16M"), transport)


def create_tensor(raw_client, *shape, **fields):
    return raw_client.call(
        create_tensor={"dtype": pb.DTYPE_F32, "shape": shape, **fields}
    ).tensor.tensor


def test_tensor_is_unreadable_until_complete_and_then_immutable(raw_client):
    values = np.arange(2 * UNIT // 4 + 5, dtype=np.float32)
    data, tensor = values.tobytes(), create_tensor(raw_client, values.size)
    for offset in (2 * UNIT, 0, 0, 2 * UNIT, UNIT):
        for request in (
            {"read": {"tensor": tensor, "bytes": 4}},
            {"run": make_copy_job({"tensor": tensor})},
            {"publish": {"tensor": tensor, "name": "early"}},
        ):
            with pytest.raises(RequestError, match="not_found"):
                raw_client.call(**request)
        raw_client.call(write={"tensor": tensor, "offset": offset, "data": data[offset:][:UNIT]})
    with pytest.raises(RequestError, match="not_found"):
        raw_client.call(write={"tensor": tensor, "data": bytes(UNIT)})
    assert (
        raw_client.call(read={"tensor": tensor, "offset": 3, "bytes": len(data) - 3}).data
        == data[3:]
    )
    np.testing.assert_array_equal(raw_client.download(tensor), values)
    for offset, size in [(1, len(data)), (2**64 - 1, 2)]:
        with pytest.raises(RequestError, match="must be within its tensor"):
            raw_client.call(read={"tensor": tensor, "offset": offset, "bytes": size})


def test_misaligned_or_partial_chunk_is_rejected(raw_client):
    tensor = create_tensor(raw_client, UNIT // 4 + 2)
    for offset, size in [(0, 0), (0, 4), (4, UNIT), (UNIT, 4), (UNIT, UNIT), (2**64 - UNIT, UNIT)]:
        with pytest.raises(RequestError, match="whole units"):
            raw_client.call(write={"tensor": tensor, "offset": offset, "data": bytes(size)})


def test_invalid_or_abandoned_tensor_leaks_no_memory(raw_client):
    for shape, fields in [([0], {}), ([-1], {}), ([1] * 9, {}), ([2], {"strides": [2]})]:
        with pytest.raises(RequestError, match="invalid_argument"):
            create_tensor(raw_client, *shape, **fields)
    with pytest.raises(RequestError, match="invalid_argument"):
        create_tensor(raw_client, 1, dtype=pb.DTYPE_NONE)
    with pytest.raises(RequestError, match="quota_exceeded"):
        create_tensor(raw_client, 2**40)
    tensor = create_tensor(raw_client, MIB)
    assert raw_client.get_status()["client_bytes"] >= 4 * MIB
    raw_client.call(release=[tensor])
    wait_for_status(raw_client, client_bytes=0)


def test_create_tensor_rejects_unused_fields(raw_client):
    for fields in ({"data": bytes(4)}, {"arena": 1}, {"tensor": 1}, {"any_layout": True}):
        with pytest.raises(RequestError, match="takes a dtype and a shape"):
            create_tensor(raw_client, 1, **fields)
    operand_with_unknown_field = pb.Operand.FromString(b"\xf8\x07\x01")
    operand_with_unknown_field.MergeFrom(pb.Operand(dtype=pb.DTYPE_F32, shape=[1]))
    with pytest.raises(RequestError, match="does not know"):
        raw_client.call(create_tensor=operand_with_unknown_field)


def test_direct_read_requires_finished_tensor_in_c_order(raw_client):
    unfinished = raw_client.call(submit=make_long_running_job(id=1, resident=True)).tensor.tensor
    any_layout = make_copy_job(
        make_ones_operand(1, 3, 4, 5), resident=True, out_layout=pb.LAYOUT_ANY
    )
    for tensor in (unfinished, raw_client.call(run=any_layout).results[0].out.tensor):
        with pytest.raises(RequestError, match="unsupported"):
            raw_client.call(read={"tensor": tensor, "bytes": 4})
    raw_client.call(cancel={"job": 1, "discard": True})


@NEEDS_EMULATOR
def test_gpu_transfers_fall_back_to_copy_jobs(start_daemon, transport):
    large_array = np.arange(MIB // 2, dtype=np.int32)
    with start_daemon(tcp=True, devices=["emulator"]).connect(transport) as client:
        np.testing.assert_array_equal(client.upload(large_array).numpy(), large_array)
        assert client.status()["jobs_done"] == 2
