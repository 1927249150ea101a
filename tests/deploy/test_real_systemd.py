"""The installed packages under a real systemd, in a container."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from daemon_process import wait_until
from doc_examples import read_code_blocks
from onnx_builder import (
    assert_close,
    evaluate_model,
    make_classifier,
    make_random_array,
    save_model,
)
from rootfs import boot_container

pytestmark = [pytest.mark.full, pytest.mark.bare_root]
TOKEN = "0123456789abcdef0123456789abcdef"
CONFIGURATION = f"""
[daemon]
listen = tcp://127.0.0.1:7410
metrics = 127.0.0.1:9410
[tenant alice]
user = alice
token = {TOKEN}
"""
MODELS = """
[model broken]
file = absent.onnx
[model classifier]
file = /srv/net.onnx
tenant = alice
"""
X = make_random_array(1, 3, 8, 8)
CLASSIFY = "convctl run classifier /srv/x.npy -o /home/alice/y.npy"
BENCH = "convctl bench conv --x 1,8,8,8 --w 8,8,3,3"


@pytest.fixture(scope="module")
def machine(bare_root, package, tmp_path_factory):
    root = bare_root.copy(tmp_path_factory.mktemp("booted") / "root")
    root.install("systemd", "systemd-sysv", "libpam-systemd", "man-db")
    root.install(package("convd"), package("convd-client"))
    root.run("useradd -m -G convd-clients alice; useradd -m mallory")
    for name in ("convd", "convd-client"):
        shutil.copy(package(name), root / "srv")
    save_model(make_classifier(), root / "srv/net.onnx")
    np.save(root / "srv/x.npy", X)
    (root / "etc/convd/convd.conf").write_text(CONFIGURATION)
    (root / "etc/convd/models.conf").write_text(MODELS)
    with boot_container(root) as running:
        yield running
        print(running.run("journalctl -u 'convd*'"))
    shutil.rmtree(root.path)


@pytest.fixture(autouse=True)
def _reset_start_limit(machine):
    """systemd allows a unit five starts in ten seconds."""
    machine.run("systemctl reset-failed")


def check_classification(machine, prefix=""):
    machine.run(f"rm -f /home/alice/y.npy; {prefix} {CLASSIFY}", "alice")
    assert_close(
        np.load(machine.root / "home/alice/y.npy"), evaluate_model(make_classifier(), X)[0]
    )


def test_jobs_and_models_run_in_sandbox(machine):
    assert machine.get_property("convd", "ActiveState") == "active"
    status = machine.run(f"cat /proc/{machine.get_property('convd', 'MainPID')}/status")
    for line in ("NoNewPrivs:\t1", "Seccomp:\t2", "CapBnd:\t0000000000000000"):
        assert line in status
    assert f"Uid:\t{machine.run('id -u convd').strip()}\t" in status

    check_classification(machine)
    check_classification(machine, f"CONVD_URL=tcp://127.0.0.1:7410 CONVD_TOKEN={TOKEN}")
    machine.run(BENCH.replace("bench", "tune"))
    assert machine.run("ls /var/cache/convd")
    scrape = r"exec 3<>/dev/tcp/127.0.0.1/9410; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3"
    assert "convd_jobs" in machine.run(f'bash -c "{scrape}"')


def test_installed_units_pass_systemd_verify(machine):
    units = "convd.service convd.socket convd@cpu.service convd-amdgpu.service convd-nvidia.service"
    assert machine.run(f"systemd-analyze verify {units} 2>&1") == ""
    assert "serve convolution" in machine.run("whatis convd")


def test_client_group_grants_socket_access_but_not_tokens(machine):
    assert "join the group" in machine.run("! convctl status 2>&1", "mallory")
    assert "denied" in machine.run("! cat /etc/convd/convd.conf 2>&1", "alice")


def test_journal_entries_have_priorities(machine):
    entries = map(json.loads, machine.run("journalctl -u convd -o json").splitlines())
    priorities = {entry["MESSAGE"]: entry["PRIORITY"] for entry in entries}
    assert priorities["listening on ipc:///run/convd/convd.sock"] == "6"
    assert {priorities[text] for text in priorities if "absent.onnx" in text} == {"4"}


def test_reload(machine):
    pid = machine.get_property("convd", "MainPID")
    configuration, models = (machine.root / f"etc/convd/{n}.conf" for n in ("convd", "models"))
    try:
        configuration.write_text("mistake")
        machine.run("! systemctl reload convd")
        check_classification(machine)
        configuration.write_text(CONFIGURATION + "[tenant bob]\nuser = 2000\n")
        models.write_text("[model added]\nfile = /srv/net.onnx\ntenant = bob\n")
        machine.run("systemctl reload convd")
        assert "added" in machine.run("convctl list --tenant bob")
        assert machine.get_property("convd", "MainPID") == pid
    finally:
        configuration.write_text(CONFIGURATION)
        models.write_text(MODELS)


def test_socket_activation_loads_models(machine):
    machine.run("systemctl stop convd.service")
    assert machine.get_property("convd", "Result") == "success"
    check_classification(machine)


def test_clients_survive_restarts_and_upgrade(machine):
    loop = f"until [ -e stop ]; do {CLASSIFY}; echo; done"
    pids = {machine.get_property("convd", "MainPID")}
    with ThreadPoolExecutor() as pool:
        client = pool.submit(machine.run, loop, "alice")
        try:
            for command in 2 * ["systemctl restart convd"] + ["dpkg -i /srv/*.deb"]:
                machine.run(command)
                pids.add(machine.get_property("convd", "MainPID"))
        finally:
            machine.run("touch stop")
        assert len(client.result()) > 3
    assert len(pids) == 4


def test_watchdog_restarts_hung_daemon(machine):
    machine.run("""
        mkdir /run/systemd/system/convd.service.d
        printf '[Service]\\nWatchdogSec=3\\n' >/run/systemd/system/convd.service.d/quick.conf
        systemctl daemon-reload; systemctl restart convd; sleep 4""")
    assert machine.get_property("convd", "NRestarts") == "0"
    machine.run(f"kill -STOP {machine.get_property('convd', 'MainPID')}")
    wait_until(lambda: machine.get_property("convd", "NRestarts") == "1", "the watchdog")
    check_classification(machine)
    assert "Watchdog timeout" in machine.run("journalctl -u convd")
    machine.run("rm -r /run/systemd/system/convd.service.d; systemctl daemon-reload")


def write_unit_override(machine, unit):
    (machine.root / "etc/convd/other.conf").write_text("[tenant alice]\nuser = alice\n")
    directory = machine.root / f"etc/systemd/system/{unit}.service.d"
    directory.mkdir()
    (directory / "options.conf").write_text(read_code_blocks("deployment.md", "ini")[0])


def test_per_device_unit(machine):
    write_unit_override(machine, "convd@")
    machine.run("systemctl enable --now convd@emulator:1")
    url = "CONVD_URL=ipc:///run/convd/emulator:1.sock"
    check_classification(machine, url)
    devices = json.loads(machine.run(f"{url} convctl status --json"))["devices"]
    assert [device["name"] for device in devices] == ["emulator:1"]
    machine.run("systemctl disable --now convd@emulator:1.socket convd@emulator:1.service")
    check_classification(machine)


def test_per_user_unit(machine):
    machine.run("systemctl start user@$(id -u mallory)")
    session = "export XDG_RUNTIME_DIR=/run/user/$(id -u)"
    machine.run(f"{session}; systemctl --user enable --now convd.socket; {BENCH}", "mallory")
    machine.run(f"{session}; systemctl --user reload convd; convctl status", "mallory")


def test_package_removal_stops_all_units(machine):
    machine.run("systemctl start convd@cpu; dpkg --remove convd")
    assert machine.run("ls /run/convd") == ""
    assert machine.get_property("convd@cpu", "ActiveState") == "inactive"
    assert (machine.root / "etc/convd/convd.conf").read_text() == CONFIGURATION
