"""Listings are complete even when the status is truncated."""

import convd
import numpy as np
from convctl_runner import Convctl


def test_name_listing_of_several_tenants_spans_pages(tmp_path, start_daemon):
    daemon = start_daemon(devices=["cpu"])
    # Tenant "test" fills exactly one page. Quotes double in JSON, and slashes occur in cursors.
    tenant_names = [f"{index:04}/" + '"' * 250 for index in range(3000)]
    administrator_names = [f"tensor{index:04}" for index in range(3100)]
    one = np.ones(1, np.float32)
    with daemon.connect() as administrator, daemon.connect(token=daemon.token) as tenant:
        for client, names in ((administrator, administrator_names), (tenant, tenant_names)):
            for name in names:
                client.upload(one, name)
        graph = convd.Graph()
        model = administrator.load_graph(graph, graph.node("tanh", graph.input((1,))), "vision")
        assert [entry["name"] for entry in tenant.list_names()] == tenant_names
        assert administrator.status()["truncated"]

    convctl = Convctl(tmp_path, daemon)
    (tensors,) = convctl.run_json("tensors")
    assert sorted(entry["name"] for entry in tensors) == tenant_names + administrator_names
    assert "vision" in convctl("list") and model.version in convctl("list")


def test_job_listing_spans_pages(tmp_path, start_daemon):
    daemon = start_daemon(devices=["cpu"])
    ones = np.broadcast_to(np.float32(1), (400, 1 << 22))
    with daemon.connect() as client, daemon.connect(token=daemon.token) as other_tenant:
        # Each job waits for the first, which writes the same memory.
        out = client.empty((400, 400))
        futures = [client.submit.matmul(ones, ones.T, solver="naive", out=out)]
        futures += [
            client.submit.copy(ones[:1, :1], out=out[:1, :1], priority=index % 100)
            for index in range(2100)
        ]
        (jobs,) = Convctl(tmp_path, daemon).run_json("jobs")
        assert [job["priority"] for job in jobs] == [0] + [index % 100 for index in range(2100)]
        assert len(client.list_jobs()) == len(futures) and other_tenant.list_jobs() == []
