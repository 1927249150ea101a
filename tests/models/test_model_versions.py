"""A model stays at its version across replacement, fork and restart, unless it follows its name."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import convd
import numpy as np
import pytest
from daemon_process import TIMEOUT_SECONDS, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:This process.*fork")

X = np.ones((1, 4), np.float32)
FORK = multiprocessing.get_context("fork")


def load_scaling_model(client, *factors, name=None):
    """Loads a model with one output per factor: the input multiplied by that factor."""
    graph = convd.Graph()
    x = graph.input((-1, 4))
    return client.load_graph(graph, [graph.node("multiply", x, X * k) for k in factors], name)


def get_factors(outputs):
    return np.reshape(outputs, (-1, 4))[:, 0].tolist()


def fork_child(action):
    """Forks now, and returns a function that has the child call `action` and asserts success."""
    start = FORK.Event()
    child = FORK.Process(target=lambda: start.wait(TIMEOUT_SECONDS) and action())
    child.start()

    def finish():
        start.set()
        child.join(TIMEOUT_SECONDS)
        child.kill()
        assert child.exitcode == 0

    return finish


def assert_factors(model, *factors):
    assert get_factors(model(X)) == list(factors)


def test_version_covers_structure_and_every_weight(local_client):
    def get_version(constant, kind="multiply", **fields):
        graph = convd.Graph()
        y = graph.node(kind, graph.input((-1,)), constant, **fields)
        return local_client.load_graph(graph, y).version

    small, large = np.ones(6, np.float32), np.ones(3 << 19, np.float32)
    assert get_version(small) == get_version(local_client.upload(small)) == get_version(small)
    versions = [get_version(small), get_version(small, "add"), get_version(small, name="y")]
    versions += [get_version(small.reshape(2, 3)), get_version(2.0), get_version(3.0)]
    for index in (0, 1 << 20, -1):
        large[index] = 2
        versions.append(get_version(large))
    assert len(set(versions)) == len(versions)


def test_version_is_the_same_in_every_release(local_client):
    """Workers keep their models across an upgrade of the daemon only while this holds."""
    expected = "0e695c36cca2dc5a68e994a1ad551cfa"
    assert load_scaling_model(local_client, 2).version == expected


def test_only_following_model_runs_replacement(start_daemon, transport):
    daemon = start_daemon(tcp=True)
    with daemon.connect(transport) as publisher, daemon.connect(transport) as worker:
        first_version = load_scaling_model(publisher, 2, name="net").version
        pinned, following = worker.open_model("net"), worker.open_model("net", follow=True)
        snapshot, earlier_run = following.pin(), following.submit(X)
        second_version = load_scaling_model(publisher, 7, 8, name="net").version

        assert get_factors(earlier_run.result()) == [2]
        for model in (pinned, snapshot):
            assert_factors(model, 2)
            assert (model.version, len(model.outputs)) == (first_version, 1)
        assert [y.shape for y in following(X)] == [X.shape] * 2
        assert get_factors(following.submit(X).result()) == [7, 8]
        assert (following.version, len(following.outputs)) == (second_version, 2)
        assert [entry["version"] for entry in worker.list_names()] == [second_version]

        publisher.delete("net")
        with pytest.raises(convd.Error, match="no tensor or graph named"):
            following(X)


def test_following_model_under_concurrent_replacement_leaks_nothing(start_daemon):
    daemon = start_daemon()
    with daemon.connect() as client, ThreadPoolExecutor(3) as pool:
        load_scaling_model(client, 1, name="net")
        model = client.open_model("net", follow=True)
        runs = pool.map(lambda _: get_factors(model(X)), range(600))
        for step in range(30):
            load_scaling_model(client, *([2, 3] if step % 2 else [1]), name="net")
        assert all(factors in ([1], [2, 3]) for factors in runs)
        assert_factors(model, 2, 3)
        held_bytes = client.status()["client_bytes"]
        for _ in range(100):
            model(X)
        assert client.status()["client_bytes"] == held_bytes


def test_replaced_version_fails_after_a_restart(start_daemon, transport):
    daemon = start_daemon(tcp=True)
    with daemon.connect(transport) as worker:
        pinned = load_scaling_model(worker, 2, name="net")
        following = worker.open_model("net", follow=True)
        daemon.stop()
        daemon.start()
        with daemon.connect(transport) as publisher:
            newest = load_scaling_model(publisher, 7, name="net")
            message = f'{pinned.version[:12]} of model "net" is gone.*{newest.version[:12]}'
            with pytest.raises(convd.Error, match=message) as failure:
                pinned(X)
            assert failure.value.code == "not_found"
            assert_factors(following, 7)
            load_scaling_model(publisher, 2, name="net")
            assert_factors(pinned, 2)


def test_forked_child_runs_the_versions_that_its_parent_held(start_daemon, transport):
    with start_daemon(tcp=True).connect(transport) as client:
        named, unnamed = load_scaling_model(client, 2, name="net"), load_scaling_model(client, 3)
        following = client.open_model("net", follow=True)
        load_scaling_model(client, 7, 8, name="net")

        def check_models():
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda _: assert_factors(unnamed, 3), range(4)))
            assert_factors(named, 2)
            assert_factors(following, 7, 8)

        def check_in_three_generations():
            fork_child(check_models)()
            check_models()
            fork_child(check_models)()

        fork_child(check_in_three_generations)()
        check_models()


def test_local_child_keeps_model_that_parent_freed(start_daemon):
    daemon = start_daemon()
    with daemon.connect() as observer:
        with daemon.connect() as client:
            model = load_scaling_model(client, 3)

            def run_and_free():
                assert_factors(model, 3)
                model.free()
                wait_until(
                    lambda: client.status()["clients"] == 2, "the inherited connection's end"
                )

            descriptor_count = len(os.listdir("/proc/self/fd"))
            fork_child(lambda: None)()
            assert len(os.listdir("/proc/self/fd")) == descriptor_count
            finish_child = fork_child(run_and_free)
            model.free()
        finish_child()
        wait_until(lambda: observer.status()["client_bytes"] < 2048, "the model to be freed")


def test_child_keeps_descriptors_that_reuse_inherited_numbers(start_daemon):
    with start_daemon().connect() as client:
        model = load_scaling_model(client, 3)

        def daemonize_and_run():
            descriptors = range(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
            for descriptor in descriptors:
                os.dup2(2, descriptor)
            assert_factors(model, 3)
            assert all(os.path.sameopenfile(2, descriptor) for descriptor in descriptors)

        fork_child(daemonize_and_run)()


def test_remote_child_fails_clearly_once_its_parent_frees_the_model(start_daemon):
    with start_daemon(tcp=True).connect("tcp") as client:
        model = load_scaling_model(client, 3)

        def expect_failure():
            with pytest.raises(convd.Error, match=f"{model.version[:12]} of the model is gone"):
                model(X)

        finish_child = fork_child(expect_failure)
        model.free()
        finish_child()
