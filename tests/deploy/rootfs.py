"""Private Debian root file systems, entered with chroot or boot_container with systemd-nspawn."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

from daemon_process import TIMEOUT_SECONDS, wait_until
from doc_examples import get_command_output

# How this machine reaches its package registries.
NETWORK_VARIABLES = ("http_proxy", "https_proxy", "no_proxy", "PIP_INDEX_URL")
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
ENTER = """
    mount -t proc proc "$1/proc"
    mount --rbind /dev "$1/dev"
    mount --rbind /sys "$1/sys"
    mount -o remount,bind,ro "$1/sys"
    exec chroot "$1" sh -euc "cd; $2"
"""


class RootFilesystem:
    def __init__(self, path):
        self.path = path
        self.env = {name: os.environ[name] for name in NETWORK_VARIABLES if name in os.environ}
        self.env |= {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}
        self.env |= {"DEBIAN_FRONTEND": "noninteractive", "PIP_CERT": "/root/certificates.crt"}
        self.env |= {"LANG": "C.UTF-8"}

    def __truediv__(self, name):
        return self.path / name

    def bootstrap(self):
        """Installs the host's release, so that packages built on the host are compatible."""
        release = get_command_output("sh", "-c", '. /etc/os-release; printf %s "$VERSION_CODENAME"')
        get_command_output("debootstrap", "--variant=minbase", release, self.path)
        shutil.copy(CERTIFICATES, self / "root/certificates.crt")
        (self / "etc/hosts").write_text("127.0.0.1 localhost\n")
        (self / "etc/dpkg/dpkg.cfg.d/quick").write_text("force-unsafe-io\n")
        # The host's sources include the security updates, where Debian 12 has clang-22.
        (self / "etc/apt/sources.list").unlink()
        get_command_output("sh", "-c", 'cp -R /etc/apt/sources.list* "$0"', self / "etc/apt")
        self.run("apt-get -qq update")
        return self

    def copy(self, path):
        get_command_output("cp", "-a", self.path, path)
        return RootFilesystem(path)

    def run(self, script):
        """Runs `script` in the root and returns its output. No mount or process outlives it."""
        command = ["unshare", "--mount", "--pid", "--kill-child", "sh", "-euc", ENTER, "sh"]
        return get_command_output(
            *command, self.path, script, env=self.env, stdin=subprocess.DEVNULL
        )

    def install(self, *packages):
        """Installs `packages`, each a package name or the path of a .deb on the host."""
        for package in packages:
            if isinstance(package, Path):
                shutil.copy(package, self / "tmp")
        names = [f"/tmp/{p.name}" if isinstance(p, Path) else p for p in packages]
        self.run(f"apt-get -qq install -y --no-install-recommends {' '.join(names)}")

    def install_toolchain(self):
        """Installs Clang 22 and a current CMake, and makes them the defaults of `run`."""
        self.install("clang-22", "python3-venv")
        self.run("python3 -m venv /opt/cmake; /opt/cmake/bin/pip install -q 'cmake>=4.4'")
        self.run(
            "ln -s /opt/cmake/bin/cmake /opt/cmake/bin/cpack /opt/cmake/bin/ctest /usr/local/bin"
        )
        self.env |= {"CC": "clang-22", "CXX": "clang++-22"}


@contextlib.contextmanager
def create_control_groups():
    """Creates a child of this process's control group in each hierarchy that systemd uses."""
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    directories = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group_path = line.split(":", 2)
        for _, point, kind, options, *_ in mounts:
            named = controllers == "name=systemd" and controllers in options.split(",")
            if named or (not controllers and kind == "cgroup2"):
                directories.append(Path(f"{point}{group_path}/convd-test-{os.getpid()}"))
    try:
        for directory in directories:
            directory.mkdir()
        yield directories
    finally:
        for directory in directories:
            for group, _, _ in os.walk(directory, topdown=False):
                os.rmdir(group)


class BootedContainer:
    """A booted root, with no network but its own loopback."""

    def __init__(self, root, init):
        self.root, self.init = root, init

    def run(self, script, user="root"):
        command = ["nsenter", "--all", "--target", self.init, "runuser", "-u", user, "--"]
        return get_command_output(*command, "sh", "-euc", f"cd /tmp; {script}", env=self.root.env)

    def get_property(self, unit, field):
        return self.run(f"systemctl show --value -p {field} {unit}").strip()


@contextlib.contextmanager
def boot_container(root):
    command = ["systemd-nspawn", "--boot", "--directory", root.path, "--private-network"]
    command += ["--register=no", "--keep-unit", "--link-journal=no", "--console=read-only"]
    log_path = root.path.with_suffix(".log")
    with create_control_groups() as groups, log_path.open("w") as log:

        def join_groups():
            for group in groups:
                (group / "cgroup.procs").write_text("0")

        nspawn = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, preexec_fn=join_groups
        )

        def find_init():
            assert nspawn.poll() is None, log_path.read_text()
            for child in Path(f"/proc/{nspawn.pid}/task/{nspawn.pid}/children").read_text().split():
                if os.path.exists(f"/proc/{child}/root/run/systemd/private"):
                    with contextlib.suppress(FileNotFoundError):
                        if Path(f"/proc/{child}/comm").read_text() == "systemd\n":
                            return child

        try:
            machine = BootedContainer(root, wait_until(find_init, "systemd"))
            machine.run("systemctl is-system-running --wait || true")
            yield machine
        finally:
            # The first signal asks for a shutdown, and the second kills the machine.
            for _ in range(2):
                nspawn.send_signal(signal.SIGTERM)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    nspawn.wait(TIMEOUT_SECONDS)
