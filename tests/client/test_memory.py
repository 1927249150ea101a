"""Storage of operands and results: shared memory, DLPack, resident tensors and names."""

import ctypes
import mmap
import pickle
import random

import numpy as np
import pytest
from daemon_process import wait_until
from workloads import check_matmul, expect_error, make_matmul_case

MIB = 1 << 20


def get_client_bytes(client):
    return client.status()["client_bytes"]


def test_shared_operands_and_outputs_are_not_copied(start_daemon):
    """The quota is too small for a copy of either."""
    daemon = start_daemon(tenant="memory = 20M")
    with daemon.connect(token=daemon.token) as client:
        x, out = client.empty((1, 1, 2 * MIB)), client.empty((1, 1, 2 * MIB))
        x[...] = 3
        assert (
            client.conv(x[..., ::-1], np.full((1, 1, 1), 2, np.float32), out=out, solver="naive")
            is out
        )
        assert (out == 6).all()
        with expect_error("quota_exceeded", match="memory"):
            client.conv(x.copy(), np.ones((1, 1, 1), np.float32), out=out)


def test_freed_results_are_reused(client):
    a, b, _ = make_matmul_case(100)
    addresses = {client.matmul(a, b).ctypes.data for _ in range(20)}
    assert len(addresses) <= 2
    assert all(address % 64 == 0 for address in addresses)


def test_live_blocks_never_overlap(client):
    rng, live = random.Random(0), {}
    for step in range(3000):
        if live and rng.random() < 0.45:
            marker = rng.choice(list(live))
            assert (live.pop(marker) == marker).all()
        else:
            live[step] = client.empty(int(2 ** rng.uniform(0, 15)) - 1, np.int32)
            live[step][...] = step
    assert all((array == marker).all() for marker, array in live.items())


def test_large_idle_memory_is_released(start_daemon):
    daemon = start_daemon(tcp=True)
    with daemon.connect() as local, daemon.connect("tcp") as remote:
        for client in (local, remote):
            client.upload(np.ones(32 * MIB, np.int8)).free()
        wait_until(lambda: get_client_bytes(local) < MIB)


def count_resident_bytes(ranges):
    """Counts the pages that start in the (address, size) `ranges`; an unmapped range has none."""
    page_count = 0
    for address, size in ranges:
        flags = (ctypes.c_ubyte * (size // mmap.PAGESIZE))()
        page = ctypes.c_void_p(address + -address % mmap.PAGESIZE)
        if ctypes.CDLL(None).mincore(page, ctypes.c_size_t(len(flags) * mmap.PAGESIZE), flags) == 0:
            page_count += sum(flag & 1 for flag in flags)
    return page_count * mmap.PAGESIZE


def make_sparse_results(client):
    """Computes 128 MiB of results. Returns every 16th (entry i holds i) and all address ranges."""
    x = np.ones((1, 1, MIB // 8), np.float32)
    results = [client.conv(x, np.full((1, 1, 1), i / 16, np.float32)) for i in range(256)]
    return results[::16], [(y.ctypes.data, y.nbytes) for y in results]


def test_freed_results_beside_live_ones_are_returned(start_daemon):
    daemon = start_daemon(tcp=True)
    with daemon.connect() as local, daemon.connect("tcp") as remote:
        with daemon.connect() as closed:
            groups = [make_sparse_results(client) for client in (local, remote, closed)]
        wait_until(lambda: get_client_bytes(local) < 24 * MIB)
        for results, ranges in groups:
            wait_until(lambda ranges=ranges: count_resident_bytes(ranges) < 32 * MIB)
            for i, y in enumerate(results):
                assert (local.conv(y, np.ones((1, 1, 1), np.float32)) == i).all()
        assert get_client_bytes(local) < 96 * MIB


def test_sparse_arenas_are_released_under_quota(start_daemon):
    daemon = start_daemon(tenant="memory = 170M")
    with daemon.connect(token=daemon.token) as client:
        results, _ = make_sparse_results(client)
        arrays = [client.empty(results[0].shape) for _ in range(200)][::25]
        tensor = client.copy(np.broadcast_to(np.int8(1), 150 * MIB), resident=True)
        assert tensor.shape == (150 * MIB,)
        # The arenas no longer fit the quota, so these operands are copied.
        for i, out in enumerate(arrays):
            client.conv(results[i], np.ones((1, 1, 1), np.float32), out=out)
            assert (out == i).all()


def test_idle_memory_is_released_under_quota(start_daemon, transport):
    daemon = start_daemon(tcp=True, tenant="memory = 40M")
    with daemon.connect(transport, token=daemon.token) as client:
        tensor = client.upload(np.ones(18 * MIB, np.int8))
        assert client.copy(tensor, resident=True).shape == tensor.shape


def test_invalid_sizes_are_rejected(client):
    with expect_error("invalid_argument"):
        client.empty(2**60, np.int8)
    with expect_error("invalid_argument"):
        client.empty((-1, 3))
    check_matmul(client)


def test_channels_last_input_gives_channels_last_output(client):
    random_values = np.random.default_rng(0).integers
    w = random_values(-3, 4, (8, 8, 1, 1)).astype(np.float32)
    for size in (5, 200):
        x = random_values(-3, 4, (1, size, size, 8)).astype(np.float32).transpose(0, 3, 1, 2)
        y = client.conv(x, w, residual=x)
        assert y.strides[1:] == x.strides[1:]
        assert client.conv(x, w, out_layout="nchw").flags.c_contiguous
        np.testing.assert_array_equal(y, np.einsum("nchw,oc->nohw", x, w[..., 0, 0]) + x)


@pytest.mark.parametrize("step", [1, -1, 2])
def test_multi_chunk_tensor_round_trips(client, step):
    array = np.arange(3 * MIB + 7, dtype=np.int32)[::step]
    tensor = client.upload(array)
    np.testing.assert_array_equal(tensor.numpy(), array)
    out = np.zeros(3 * MIB + 7, np.int32)[::step]
    np.testing.assert_array_equal(client.copy(tensor, out=out), array)


def test_swapped_byte_order_and_record_fields_are_accepted(client):
    a, b, expected = make_matmul_case(6)
    records = np.zeros(a.shape, [("flag", "u1"), ("value", "f4")])
    records["value"] = a
    np.testing.assert_array_equal(client.matmul(records["value"], b.astype(">f4")), expected)


def test_another_clients_memory_is_an_ordinary_operand(daemon, client):
    a, b, expected = make_matmul_case(6)
    with daemon.connect() as other:
        foreign_buffer = other.empty(a.shape)
        foreign_buffer[...] = a
        np.testing.assert_array_equal(client.matmul(foreign_buffer, b), expected)
        with expect_error("not_found", match="another client's"):
            client.matmul(a, other.upload(b))


class Exporter:
    def __init__(self, array, device=1):
        self.array, self.device = array, device

    def __dlpack__(self):
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return self.device, 0


def test_dlpack_operands_must_be_on_cpu(client):
    a, b, expected = make_matmul_case(6)
    np.testing.assert_array_equal(client.matmul(Exporter(b.T), Exporter(a.T)), expected.T)
    with expect_error("invalid_argument", match=r"a is on this process's own GPU.*\.cpu\(\)"):
        client.matmul(Exporter(a, device=2), b)


class VersionedExporter(Exporter):
    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class CopyingExporter(Exporter):
    def __dlpack__(self, **options):
        return self.array.__dlpack__(**{**options, "copy": True})


class UnversionedCopyingExporter(Exporter):
    def __dlpack__(self):
        return self.array.copy().__dlpack__()


@pytest.mark.parametrize("exporter", [Exporter, VersionedExporter])
def test_dlpack_out_is_written(local_client, exporter):
    a, b, expected = make_matmul_case(6)
    out = np.zeros_like(expected)
    local_client.matmul(a, b, out=exporter(out.T))
    np.testing.assert_array_equal(out.T, expected)


def test_read_only_dlpack_tensor_is_only_an_input(local_client):
    a, b, expected = make_matmul_case(6)
    a.flags.writeable = False
    np.testing.assert_array_equal(local_client.matmul(VersionedExporter(a), b), expected)
    with expect_error("invalid_argument", match="out is read-only"):
        local_client.matmul(b, b, out=VersionedExporter(a))


@pytest.mark.parametrize("exporter", [CopyingExporter, UnversionedCopyingExporter])
def test_copied_dlpack_tensor_is_only_an_input(local_client, exporter):
    a, b, expected = make_matmul_case(6)
    np.testing.assert_array_equal(local_client.matmul(exporter(a), b), expected)
    with expect_error("invalid_argument", match="out exports a copy"):
        local_client.matmul(b, b, out=exporter(a))


def test_unknown_option_raises_type_error(local_client):
    with pytest.raises(TypeError, match="strides"):
        local_client.matmul(*make_matmul_case(2)[:2], strides=2)


def test_tensor_is_immutable_and_valid_until_freed(start_daemon, transport):
    a, b, expected = make_matmul_case(64)
    with start_daemon(tcp=True).connect(transport) as client:
        tensor = client.matmul(a, b, resident=True)
        assert (tensor.shape, tensor.dtype) == (expected.shape, np.float32)
        np.testing.assert_array_equal(tensor.numpy(), expected)
        with pytest.raises(TypeError, match="by name"):
            pickle.dumps(tensor)
        with expect_error("invalid_argument", match="never change"):
            client.matmul(a, b, out=tensor)

        before, dropped = get_client_bytes(client), client.upload(a)
        del dropped
        assert get_client_bytes(client) == before
        tensor.free()
        tensor.free()
        assert get_client_bytes(client) <= before - expected.nbytes
        with expect_error("not_found"):
            tensor.numpy()


def test_numpy_downloads_a_tensor(local_client):
    tensor = local_client.upload(np.arange(3, dtype=np.float32))
    assert np.asarray(tensor).tolist() == [0, 1, 2]
    assert np.array(tensor, np.int32).dtype == np.int32


def test_any_layout_tensor_downloads_in_requested_layout(client):
    x = np.arange(2 * 8 * 3 * 5, dtype=np.float32).reshape(2, 8, 3, 5)
    tensor = client.copy(x, resident=True, out_layout="any")
    np.testing.assert_array_equal(tensor.numpy(), x)
    np.testing.assert_array_equal(tensor.numpy("nhwc"), np.moveaxis(x, 1, -1))
    np.testing.assert_array_equal(
        tensor.numpy("nchw4"), np.moveaxis(x.reshape(2, 2, 4, 3, 5), 2, -1)
    )
    with expect_error("invalid_argument", match="any"):
        client.upload(x).numpy("nhwc")


def test_named_tensor_can_be_opened_replaced_and_deleted(daemon, transport):
    a, b, _ = make_matmul_case(4)
    with daemon.connect(transport) as first:
        first.upload(a, "client/weights")
    with daemon.connect(transport) as client:
        old_tensor = client.open("client/weights")
        with expect_error("already_exists"):
            client.upload(b, "client/weights", exclusive=True)
        client.upload(b, "client/weights", shared=True)
        with daemon.connect("tcp" if transport == "local" else "local") as other:
            new_tensor = other.open("client/weights", tenant=client.status()["tenant"])
            np.testing.assert_array_equal(new_tensor.numpy(), b)
        client.delete("client/weights")
        with expect_error("not_found", match="client/weights"):
            client.open("client/weights")
        np.testing.assert_array_equal(old_tensor.numpy(), a)


def test_explain_lists_the_plan_that_runs(client):
    a, b, _ = make_matmul_case(64)
    chosen = [plan["plan"] for plan in client.explain.matmul(a, b) if plan["chosen"]]
    assert client.submit.matmul(a, b).report()["plan"] in chosen


def test_large_transfer_needs_no_extra_quota(start_daemon, transport):
    daemon = start_daemon(tcp=True, devices=["cpu"], tenant="memory = 16M")
    large_array = np.arange(15 * MIB // 4 + 3, dtype=np.int32)
    with daemon.connect(transport, token=daemon.token) as client:
        client.upload(large_array, "large")
    with daemon.connect("tcp") as client:
        np.testing.assert_array_equal(client.open("large").numpy(), large_array)


def test_large_copies_convert_layout_and_dtype(client):
    x = np.arange(4 * 300 * 300, dtype=np.float32).reshape(1, 4, 300, 300) % 1000
    tensor = client.upload(x)
    np.testing.assert_array_equal(client.upload(x.T).numpy(), x.T)
    np.testing.assert_array_equal(client.upload(x[..., ::-1]).numpy(), x[..., ::-1])
    np.testing.assert_array_equal(client.copy(tensor, out=np.empty_like(x.T, order="C").T), x)
    np.testing.assert_array_equal(client.copy(tensor, out_dtype=np.float16), x.astype(np.float16))
    np.testing.assert_array_equal(client.copy(tensor, out_layout="nhwc"), x.transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(client.copy(x, resident=True, out_layout="any").numpy(), x)


def test_large_upload_waits_for_the_job_that_writes_it(client):
    x, out = (
        np.ones((MIB // 4, 2), np.float32),
        np.zeros((MIB // 4, 2), np.float32),
    )
    future = client.submit.matmul(x, x[:2], out=out)
    assert (client.upload(out).numpy() == 2).all()
    assert future.done()


def test_small_remote_tensor_is_freed_with_no_further_call(start_daemon):
    daemon = start_daemon(tcp=True)
    with daemon.connect("tcp") as client, daemon.connect() as observer:
        tensor = client.upload(np.ones(MIB // 2, np.int8))
        assert get_client_bytes(observer) > MIB // 2
        tensor.free()
        wait_until(lambda: get_client_bytes(observer) < MIB // 2)


def test_small_blocks_after_large_one_do_not_grow_memory(start_daemon):
    with start_daemon().connect() as client:
        large_array = client.empty(24 * MIB, np.int8)
        for _ in range(8):
            client.empty(64, np.int8)
        assert get_client_bytes(client) < 2.1 * large_array.nbytes
