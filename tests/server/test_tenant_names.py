"""Named tensors."""

import numpy as np
import pytest
from raw_client import MIB, RequestError, pb, wait_for_status


@pytest.fixture
def private_daemon(start_daemon):
    return start_daemon(config=f"[tenant other]\ntoken = {'o' * 32}\n")


def publish_tensor(client, name, values, **flags):
    tensor = client.upload(values)
    client.call(publish={"tensor": tensor, "name": name, **flags})
    return tensor


def read_named_tensor(client, name, **owner):
    return client.download(client.call(open={"name": name, **owner}).tensor.tensor).tolist()


def test_name_outlives_client_until_deleted(private_daemon, connect_raw):
    publisher, reader = connect_raw(private_daemon), connect_raw(private_daemon)
    publish_tensor(publisher, "größe", [1, 2])
    publisher.close()
    wait_for_status(reader, clients=1)
    opened = reader.call(open={"name": "größe"}).tensor
    assert (opened.dtype, opened.shape) == (pb.DTYPE_F32, [2])

    reader.call(unpublish={"name": "größe"})
    with pytest.raises(RequestError, match=r'not_found: .*"größe"'):
        read_named_tensor(reader, "größe")
    assert reader.download(opened.tensor).tolist() == [1, 2]
    reader.call(release=[opened.tensor])
    assert reader.get_status()["client_bytes"] == 0


def test_concurrent_exclusive_publishes_keep_one_copy(private_daemon, connect_raw):
    weights = np.arange(MIB // 4, dtype=np.float32)
    workers = [connect_raw(private_daemon) for _ in range(16)]
    tensors = [worker.upload(weights) for worker in workers]
    for worker, tensor in zip(workers, tensors, strict=True):
        worker.send(publish={"tensor": tensor, "name": "w", "exclusive": True})
    for worker, tensor in zip(workers, tensors, strict=True):
        worker.receive()
        np.testing.assert_array_equal(worker.download(tensor), weights)
    assert MIB <= workers[0].get_status()["client_bytes"] < 1.1 * MIB


@pytest.mark.parametrize("new_values", [[1, 3], [[1, 2]]], ids=["other values", "other shape"])
def test_replaced_tensor_stays_valid_for_open_handles(private_daemon, connect_raw, new_values):
    client = connect_raw(private_daemon)
    old_tensor = publish_tensor(client, "w", [1, 2])
    with pytest.raises(RequestError, match="already_exists"):
        publish_tensor(client, "w", new_values, exclusive=True)
    assert read_named_tensor(client, "w") == [1, 2]
    publish_tensor(client, "w", new_values)
    assert read_named_tensor(client, "w") == new_values
    assert client.download(old_tensor).tolist() == [1, 2]


def test_name_is_private_by_default_and_read_only_when_shared(private_daemon, connect_raw):
    owner, other = (
        connect_raw(private_daemon, token=private_daemon.token),
        connect_raw(private_daemon, token="o" * 32),
    )
    publish_tensor(owner, "secret", [1])
    publish_tensor(owner, "public", [2], shared=True)
    for name, tenant in [("secret", "test"), ("secret", ""), ("public", ""), ("public", "nobody")]:
        with pytest.raises(RequestError, match="not_found"):
            read_named_tensor(other, name, tenant=tenant)
    assert read_named_tensor(other, "public", tenant="test") == [2]

    foreign_tensor = other.call(open={"name": "public", "tenant": "test"}).tensor.tensor
    for request in [
        {"unpublish": {"name": "public", "tenant": "test"}},
        {"publish": {"tensor": foreign_tensor, "name": "mine"}},
    ]:
        with pytest.raises(RequestError, match="permission_denied"):
            other.call(**request)
    publish_tensor(other, "public", [3])
    assert read_named_tensor(owner, "public") == [2]

    connect_raw(private_daemon).call(unpublish={"name": "secret", "tenant": "test"})
    assert [name["name"] for name in owner.get_status()["names"]] == ["public"]


def test_name_must_be_printable_text(daemon, connect_raw):
    client = connect_raw(daemon)
    for name in ["", "x" * 256, "two\nlines", "\x1b[2J", "\x9b2J"]:
        with pytest.raises(RequestError, match="invalid_argument: a name"):
            publish_tensor(client, name, [1])
    name = '"\\/../%s'.ljust(255, "x")
    publish_tensor(client, name, [1])
    assert name in [entry["name"] for entry in client.get_status()["names"]]
    client.call(unpublish={"name": name})
