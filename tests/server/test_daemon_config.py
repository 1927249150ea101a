"""The configuration file: errors, accepted syntax and reloading."""

import subprocess

import pytest
from daemon_process import BUILD_DIR, TIMEOUT_SECONDS
from raw_client import MIB, RequestError, read_until_closed, reload_config

TOKEN, OTHER_TOKEN = "6f1d0c8e5b7a49d2a3c4e5f60718293a", "0123456789abcdef0123456789abcdef"
ALICE_CONFIG = f"[tenant alice]\ntoken = {TOKEN}\n"


@pytest.fixture
def check_config(tmp_path):
    def run(content, *args, mode=0o600):
        path = tmp_path / "convd.ini"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        path.chmod(mode)
        command = [BUILD_DIR / "bin/convd", "--check", "--config", path, *args]
        return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)

    return run


@pytest.mark.parametrize(
    ("content", "line", "expected_message"),
    [
        ("threads = 2\n", 1, "needs a section"),
        ("; first\n\n[demon]\nthreads = 2\n", 3, "unknown section [demon]"),
        ("[daemon]\nthread = 2\n", 2, 'unknown setting "thread"; expected one of listen'),
        ("[daemon]\nthreads = 0\n", 2, "from 1 to 1024"),
        ("[daemon]\nthreads =\n", 2, "no value"),
        ("[daemon]\nthreads = 1\nthreads = 2\n", 3, "set twice"),
        ("[daemon]\ntrusted_network = maybe\n", 2, "yes or no"),
        ("[daemon]\nsocket_mode = 0999\n", 2, "octal"),
        ("[daemon]\nlisten = tcp://127.0.0.1\n", 2, "cannot listen"),
        ("[daemon]\ncache_dir = " + "x" * 5000 + "\n", 2, "longer than"),
        ("[daemon\n", 1, "expected [section]"),
        ("[daemon]\rthreads = 1\r", 1, "LF or CRLF"),
        ("[daemon]\n".encode("utf-16"), 1, "UTF-16"),
        ("[defaults]\nuser = 0\n", 2, "unknown setting"),
        (ALICE_CONFIG + "memory = 512\n", 3, "such as 512M"),
        (ALICE_CONFIG + "memory = 2iG\n", 3, "such as 512M"),
        (ALICE_CONFIG + "memory = # none\n", 3, "no value"),
        (ALICE_CONFIG + "memory = 1,5G\n", 3, "such as 512M"),
        (ALICE_CONFIG + "memory = 99999999999T\n", 3, "such as 512M"),
        (ALICE_CONFIG + "user = no-such-user\n", 3, "no user"),
        (ALICE_CONFIG + ALICE_CONFIG, 3, "already defined on line 1"),
        (
            ALICE_CONFIG + ALICE_CONFIG.replace("alice", "bob"),
            4,
            "alice already has the same token",
        ),
        ("[tenant a]\nuser = 7\n[tenant b]\nuser = 7\n", 4, "a already has the same user"),
        ("[tenant a b]\nuser = 7\n", 1, "invalid tenant name"),
        ("[tenant a]\nweight = 2\n", 1, "needs a user, a token or both"),
        ("[tenant a]\ntoken = short\n", 2, "convctl token"),
        (f"[tenant a]\ntoken {TOKEN}\n", 2, "expected [section]"),
        (f"[tenant a]\n{TOKEN}==\n", 2, "unknown setting"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else None,
)
def test_config_error_reports_line_and_hides_token(check_config, content, line, expected_message):
    process = check_config(content)
    assert process.returncode == 1
    assert f"convd.ini:{line}: " in process.stderr
    assert expected_message in process.stderr
    assert TOKEN not in process.stderr


def test_config_with_tokens_must_be_private(check_config):
    assert "every user can read" in check_config(ALICE_CONFIG, mode=0o644).stderr
    assert check_config(ALICE_CONFIG, mode=0o640).returncode == 0
    assert check_config("[tenant alice]\nuser = root\n", mode=0o644).returncode == 0


@pytest.mark.parametrize("host", ["0.0.0.0", "*", "[::]", "192.0.2.1"])
def test_non_loopback_address_requires_trusted_network(check_config, host):
    listen = ["--listen", f"tcp://{host}:7410"]
    assert "trusted_network = yes" in check_config(ALICE_CONFIG, *listen).stderr
    assert check_config("[daemon]\ntrusted_network = yes\n" + ALICE_CONFIG, *listen).returncode == 0


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::1]"])
def test_loopback_address_needs_no_trusted_network(check_config, host):
    assert check_config(ALICE_CONFIG, "--listen", f"tcp://{host}:7410").returncode == 0


def test_equivalent_config_formats_give_same_limits(start_daemon, connect_raw):
    daemon = start_daemon()
    base_config = ALICE_CONFIG + "memory = 1536M\nweight = 3\n"
    for text in [
        base_config,
        base_config.replace("\n", "\r\n"),
        "\ufeff" + base_config.replace("\n", "\r\n"),
        base_config.replace("\n", "\n\t "),
        base_config.replace("\n", " ; a comment\n"),
        base_config.replace("\n", "\t# a comment; another\r\n"),
        base_config.replace("1536M", "1.5 GiB").rstrip(),
        base_config.replace("1536M", "1.5Gi"),
        base_config.replace("1536M", "1536mb"),
    ]:
        assert "reloaded" in reload_config(daemon, "")
        assert "reloaded" in reload_config(daemon, text)
        [tenant] = connect_raw(daemon, token=TOKEN).get_status()["tenants"]
        limits = tenant["limits"]
        assert (tenant["name"], limits["memory"], limits["weight"]) == ("alice", 1536 * MIB, 3)


def test_comment_marker_inside_a_value_is_kept(start_daemon, connect_raw):
    token = f"{TOKEN}#;x"
    daemon = start_daemon(config=f"[tenant alice] # first\ntoken = {token} # rotated in May")
    assert connect_raw(daemon, token=token).get_status()["tenant"] == "alice"


@pytest.mark.parametrize("spellings", ["yes no", "True FALSE", "on Off", "1 0"])
def test_boolean_spellings_are_accepted(check_config, spellings):
    for spelling, exit_status in zip(spellings.split(), (0, 1), strict=True):
        process = check_config(
            f"[daemon]\ntrusted_network = {spelling}\nlisten = tcp://*:7410 # all\n{ALICE_CONFIG}"
        )
        assert process.returncode == exit_status
        assert ("trusted_network = yes" in process.stderr) == bool(exit_status)


def test_reload_applies_valid_limits_and_ignores_invalid_ones(start_daemon, connect_raw):
    daemon = start_daemon(config=ALICE_CONFIG + "memory = 1M")
    client = connect_raw(daemon, token=TOKEN)
    with pytest.raises(RequestError, match="quota_exceeded"):
        client.call(create_arena={"bytes": 2 * MIB})
    reload_config(daemon, ALICE_CONFIG + "memory = 8M")
    client.call(create_arena={"bytes": 2 * MIB})

    assert "keeping the old" in reload_config(daemon, ALICE_CONFIG + "memory = 1M\njobs = lots")
    client.call(create_arena={"bytes": 2 * MIB})


def test_reload_revokes_token_on_both_endpoints(start_daemon, connect_raw):
    daemon = start_daemon(tcp=True, config=ALICE_CONFIG)
    local, remote = connect_raw(daemon, token=TOKEN), connect_raw(daemon, "tcp", token=TOKEN)
    other_client = connect_raw(daemon)
    for client in (local, remote, other_client):
        client.assert_serving()
    reload_config(daemon, ALICE_CONFIG.replace(TOKEN, OTHER_TOKEN))

    read_until_closed(local.socket)
    with pytest.raises(RequestError, match="unauthenticated"):
        remote.assert_serving()
    connect_raw(daemon, "tcp", token=OTHER_TOKEN).assert_serving()
    other_client.assert_serving()
    assert TOKEN not in daemon.read_log() and OTHER_TOKEN not in daemon.read_log()
