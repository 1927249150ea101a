"""A daemon that serves more models than its GPU holds, and how it reports them."""

import json
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import convd
import numpy as np
import pytest
from convctl_runner import Convctl
from daemon_process import TIMEOUT_SECONDS, wait_until
from metrics_client import MetricsSnapshot, start_daemon_with_metrics
from onnx_builder import assert_close, make_model, make_node, make_random_array, save_model

WIDTH, LAYER_COUNT = 128, 4
MODEL_BYTES = LAYER_COUNT * WIDTH * WIDTH * 4
MODEL_COUNT, THREAD_COUNT = 20, 4
# Its budget holds the weights of three models.
SMALL_GPU = {"devices": ["emulator"], "env": {"CONVD_EMULATOR": "memory_mib=1,tensor_cores=0"}}
OTHER_TOKEN = "the-other-tenants-token"


def make_weights(seed, layer_count=LAYER_COUNT):
    return [
        make_random_array(WIDTH, WIDTH, seed=100 * seed + layer) / np.float32(WIDTH**0.5)
        for layer in range(layer_count)
    ]


def save_chain(path, weights):
    """Saves a model that multiplies its input by each of `weights`."""
    values = ["x", *(f"v{index}" for index in range(1, len(weights))), "y"]
    nodes = [
        make_node("MatMul", [values[i], f"w{i}"], [values[i + 1]]) for i in range(len(weights))
    ]
    constants = {f"w{index}": matrix for index, matrix in enumerate(weights)}
    return save_model(make_model(nodes, {"x": ["N", WIDTH]}, constants=constants), path)


def evaluate_chain(x, weights):
    return np.linalg.multi_dot([x.astype(np.float64), *weights])


def get_gpu_usage(client):
    (device,) = client.status()["devices"]
    return device["used_bytes"] + device["pooled_bytes"]


class RandomLoad:
    """Threads of two tenants that run randomly chosen models, and check every result."""

    def __init__(self, daemon, weights):
        self.daemon, self.weights = daemon, weights
        self.run_count = 0
        self.may_be_interrupted = False
        self.is_stopped = threading.Event()
        self.seen_versions = set()

    def run_thread(self, thread_index):
        generator = random.Random(thread_index)
        token = (self.daemon.token, OTHER_TOKEN)[thread_index % 2]
        with self.daemon.connect(token=token, reconnect_timeout=TIMEOUT_SECONDS) as client:
            indices = range(thread_index % 2, MODEL_COUNT, 2)
            models = {index: client.open_model(f"m{index}", follow=True) for index in indices}
            schedule = []
            while not self.is_stopped.is_set():
                # Each round has every model in random order, and the updated one three times.
                schedule = schedule or generator.sample([*indices, *indices[:1], *indices[:1]], 12)
                index = schedule.pop()
                x = make_random_array(1, WIDTH, seed=generator.getrandbits(32))
                try:
                    y = models[index](x)
                except convd.Error as error:
                    if self.may_be_interrupted and error.code in ("client_lost", "unavailable"):
                        continue
                    raise
                candidates = [evaluate_chain(x, weights) for weights in self.weights[index]]
                version = np.argmin([np.linalg.norm(y - expected) for expected in candidates])
                assert_close(y, candidates[version])
                self.seen_versions.add((index, version))
                self.run_count += 1


def test_twenty_models_are_served_through_rolling_update_and_restart(start_daemon, tmp_path):
    weights = [[make_weights(index)] for index in range(MODEL_COUNT)]
    weights[0].append(make_weights(MODEL_COUNT))
    config = f"[tenant other]\ntoken = {OTHER_TOKEN}\n"
    for index in range(MODEL_COUNT):
        path = save_chain(tmp_path / f"m{index}.onnx", weights[index][0])
        config += f"[model m{index}]\nfile = {path}\ntenant = {('test', 'other')[index % 2]}\n"
    daemon = start_daemon(config=config, **SMALL_GPU)
    load = RandomLoad(daemon, weights)

    def get_models():
        with daemon.connect() as administrator:
            return administrator.status()["models"]

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        threads = [pool.submit(load.run_thread, index) for index in range(THREAD_COUNT)]

        def wait_under_load(condition, description):
            wait_until(lambda: any(thread.done() for thread in threads) or condition(), description)
            for thread in filter(lambda thread: thread.done(), threads):
                thread.result()

        def wait_for_runs(count):
            target = load.run_count + count
            wait_under_load(lambda: load.run_count >= target, f"{count} runs")

        try:
            wait_under_load(lambda: len(load.seen_versions) == MODEL_COUNT, "a run of each model")
            save_chain(tmp_path / "m0.onnx", weights[0][1])
            daemon.process.send_signal(signal.SIGHUP)
            wait_under_load(lambda: (0, 1) in load.seen_versions, "the new version")
            wait_under_load(lambda: len(get_models()) == MODEL_COUNT, "the old version to go")
            wait_for_runs(30)
            assert sum(model["runs_failed"] for model in get_models()) == 0

            load.may_be_interrupted = True
            assert daemon.stop() == 0
            daemon.start()
            wait_under_load(lambda: len(get_models()) == MODEL_COUNT, "the models")
            wait_for_runs(THREAD_COUNT)
            load.seen_versions.clear()
            wait_under_load(lambda: len(load.seen_versions) == MODEL_COUNT, "a run of each model")
            assert (0, 0) not in load.seen_versions
        finally:
            load.is_stopped.set()
    for thread in threads:
        thread.result()
    assert "not loaded" not in daemon.read_log()
    with daemon.connect() as administrator:
        status = administrator.status()
    assert status["devices"][0]["memory_bytes"] // MODEL_BYTES == 3
    assert status["jobs_failed"] == 0 and status["cache_evictions"] > 0


def test_least_recently_used_model_leaves_gpu(start_daemon, tmp_path):
    x = make_random_array(1, WIDTH)
    with start_daemon(**SMALL_GPU).connect() as client:
        models = {}
        for index, name in enumerate("abcd"):
            path = save_chain(tmp_path / "m.onnx", make_weights(index))
            models[name] = client.load_onnx(path, name=name)
            models[name](x)
            models["a"](x)
        gpu_bytes = {model["name"]: model["gpu_memory"] for model in client.status()["models"]}
        assert gpu_bytes["b"] < MODEL_BYTES <= min(gpu_bytes["a"], gpu_bytes["d"])
        assert_close(models["b"](x), evaluate_chain(x, make_weights(1)))


def test_lack_of_memory_fails_only_that_request(start_daemon, tmp_path):
    daemon, x = start_daemon(**SMALL_GPU), make_random_array(1, WIDTH)
    with daemon.connect() as client:
        model = client.load_onnx(save_chain(tmp_path / "m.onnx", make_weights(0)), name="m")
        futures = [model.submit(x) for _ in range(8)]
        with pytest.raises(convd.Error, match="out of memory") as failure:
            client.load_onnx(save_chain(tmp_path / "large.onnx", make_weights(1, 20)), name="m")
        assert failure.value.code == "out_of_memory"
        with pytest.raises(convd.Error, match="out of memory"):
            model(make_random_array(1024, WIDTH))
        futures.append(model.submit(x))
        for future in futures:
            assert_close(future.result(), evaluate_chain(x, make_weights(0)))
        assert client.open_model("m").version == model.version


def test_idle_model_leaves_gpu_and_returns(start_daemon, tmp_path):
    daemon = start_daemon(config="[daemon]\ngpu_idle_seconds = 1", **SMALL_GPU)
    x = make_random_array(1, WIDTH)
    with daemon.connect() as client:
        model = client.load_onnx(save_chain(tmp_path / "m.onnx", make_weights(0)))
        model(x)
        wait_until(lambda: get_gpu_usage(client) == 0, "the GPU's memory to be freed")
        assert_close(model(x), evaluate_chain(x, make_weights(0)))


def test_new_version_is_compiled_for_shapes_of_old_one(start_daemon, tmp_path):
    with start_daemon().connect() as client:

        def get_memory(model):
            (entry,) = (m for m in client.status()["models"] if m["version"] == model.version)
            return entry["memory"]

        x = make_random_array(70, WIDTH)
        client.load_onnx(save_chain(tmp_path / "m.onnx", make_weights(0)), name="m")(x)
        model = client.load_onnx(save_chain(tmp_path / "m.onnx", make_weights(1)), name="m")
        warm_bytes = get_memory(model)
        assert_close(model(x), evaluate_chain(x, make_weights(1)))
        assert get_memory(model) == warm_bytes
        model(make_random_array(71, WIDTH))
        assert get_memory(model) > warm_bytes


def test_list_shows_versions_holders_and_charged_memory(start_daemon, tmp_path):
    daemon = start_daemon()
    convctl = Convctl(tmp_path, daemon)
    with daemon.connect() as client:
        old = client.load_onnx(save_chain(tmp_path / "m.onnx", make_weights(0)), name="m")
        old(make_random_array(70, WIDTH))
        save_chain(tmp_path / "m.onnx", make_weights(1))
        convctl("load m.onnx")
        new_entry, old_entry = convctl.run_json("list")[0]
        assert (new_entry["name"], new_entry["current"], new_entry["holders"]) == ("m", True, 0)
        assert (old_entry["name"], old_entry["current"], old_entry["holders"]) == ("m", False, 1)
        assert old_entry["version"] == old.version and old.version in convctl("list")
    wait_until(lambda: len(convctl.run_json("list")[0]) == 1, "the old version to go")
    (status,) = convctl.run_json("status")
    assert 0 <= status["client_bytes"] - new_entry["memory"] < 16384
    assert f"in place of version {old.version[:12]}" in daemon.read_log()
    assert f"unloaded model m:{old.version[:12]}" in daemon.read_log()


def test_monitoring_names_model_and_version(start_daemon, tmp_path):
    daemon = start_daemon_with_metrics(start_daemon)
    convctl, name = Convctl(tmp_path, daemon), 'Net "1"'
    with daemon.connect() as client:
        model = client.load_onnx(save_chain(tmp_path / "m.onnx", make_weights(0)), name=name)
        label = f"{name}:{model.version[:12]}"
        x = make_random_array(70, WIDTH)
        for _ in range(3):
            model(x)
        metrics = MetricsSnapshot(daemon)
        assert metrics("model_runs_done_total", version=model.version[:12]) == 3
        assert metrics("model_memory_bytes") > MODEL_BYTES
        assert 'model="Net \\"1\\""' in metrics.text
        assert "Net" not in MetricsSnapshot(daemon, token=None).text
        assert label in convctl("top --interval 0.01")

        tracer = convctl.start("trace --duration 0.1 -o trace.json")
        while tracer.poll() is None:
            model(x)
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        assert {event["name"].partition(" ")[2] for event in events if event["ph"] in "Xb"} == {
            label
        }


def test_jobs_name_model_and_version(start_daemon, tmp_path):
    with start_daemon(devices=["emulator"]).connect() as client:
        model = client.load_onnx(save_chain(tmp_path / "m.onnx", make_weights(0)), name="m")
        future = model.submit(make_random_array(20000, WIDTH))
        jobs = [(job["model"], job["version"]) for job in client.status()["jobs"]]
        future.cancel()
        assert jobs == [("m", model.version)]
