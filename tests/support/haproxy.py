"""Runs HAProxy with the shipped configuration, and issues test certificates."""

import csv
import re
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from daemon_process import ROOT, TIMEOUT_SECONDS, find_free_port, start_child, wait_until

HAPROXY_PATH = shutil.which("haproxy") or "/usr/sbin/haproxy"
NEW_KEY_ARGUMENTS = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]


def run_openssl(*arguments, **options):
    return subprocess.run(
        ["openssl", *arguments], capture_output=True, check=True, **options
    ).stdout


class CertificateAuthority:
    """A private certificate authority, whose certificate is `path`."""

    def __init__(self, directory):
        self.path, self._key = directory / "ca.pem", directory / "ca.key"
        run_openssl(
            "req",
            "-x509",
            *NEW_KEY_ARGUMENTS,
            "-subj",
            "/CN=ca",
            "-keyout",
            self._key,
            "-out",
            self.path,
        )

    def issue(self, path, names, days):
        """Writes a key and its certificate to `path`."""
        subject = ["-subj", "/CN=convd", "-addext", f"subjectAltName={names}"]
        request = run_openssl("req", *NEW_KEY_ARGUMENTS, *subject, "-keyout", path)
        signing = ["-CA", self.path, "-CAkey", self._key, "-copy_extensions", "copy"]
        with path.open("ab") as file:
            file.write(run_openssl("x509", "-req", *signing, "-days", str(days), input=request))


class HAProxy:
    """Proxies to `servers`, each the tail of a `server` line, with a certificate for `names`.

    The configuration differs from the shipped file only in addresses, paths, the user and
    `changes`, which maps regular expressions to replacements.
    """

    def __init__(self, *servers, names="DNS:localhost,IP:127.0.0.1", days=2, changes=None):
        self.directory = Path(tempfile.mkdtemp(prefix="convd-"))
        self.port = find_free_port()
        self.authority = CertificateAuthority(self.directory)
        self.authority.issue(self.directory / "convd.pem", names, days)
        self.url = self.make_url(f"127.0.0.1:{self.port}")
        config = (ROOT / "deploy/cluster/haproxy.cfg").read_text()
        lines = (f"server d{index} {server}" for index, server in enumerate(servers))
        for pattern, replacement in {
            r"(user|group) haproxy": "",
            r"/(run|etc)/haproxy": str(self.directory),
            r"bind :7411": f"bind 127.0.0.1:{self.port}",
            r"server local .*": "\n".join(lines),
            **(changes or {}),
        }.items():
            config, count = re.subn(pattern, replacement, config)
            assert count, pattern
        (self.directory / "haproxy.cfg").write_text(config)
        self.process = None

    def make_url(self, address):
        return f"tls+tcp://{address}?ca={self.authority.path}"

    def start(self, *arguments):
        log = self.directory / "log"
        command = [HAPROXY_PATH, "-db", "-dW", "-f", self.directory / "haproxy.cfg", *arguments]
        self.process = start_child(command, log)

        def is_serving():
            assert self.process.poll() is None, f"HAProxy exited:\n{log.read_text()}"
            return f"Pid: {self.process.pid}\n" in self.send_command("show info")

        wait_until(is_serving, "HAProxy")
        return self

    def reload(self):
        """Starts a new process, and waits until the old one and its connections are gone."""
        old_process = self.process
        self.start("-sf", str(old_process.pid))
        old_process.wait(TIMEOUT_SECONDS)

    def send_command(self, command):
        """Returns the response to an admin `command`, or "" if HAProxy is not listening."""
        with socket.socket(socket.AF_UNIX) as admin:
            admin.settimeout(TIMEOUT_SECONDS)
            if admin.connect_ex(str(self.directory / "admin.sock")):
                return ""
            admin.sendall(f"{command}\n".encode())
            with admin.makefile() as response:
                return response.read()

    def get_server_health(self):
        """Returns, for each server, whether it receives new connections."""
        rows = csv.DictReader(self.send_command("show stat convd 4 -1").splitlines())
        return [row["status"].startswith("UP") for row in rows]

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def close(self):
        self.kill()
        shutil.rmtree(self.directory, ignore_errors=True)
