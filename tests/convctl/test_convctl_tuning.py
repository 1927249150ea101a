"""explain, bench and tune, and the tuning store as a daemon uses it."""

import contextlib
import re
import sqlite3

import numpy as np
import pytest
from convctl_runner import Convctl, get_chosen_plan
from daemon_process import ROOT, wait_until

JOB = "conv --x 1,16,14,14 --w 16,16,3,3 --padding 1"
LONG_RUNNING_JOB = "conv --x 1,256,200,200 --w 256,256,31,31 --direct"


def open_store(daemon):
    return contextlib.closing(
        sqlite3.connect(daemon.cache_dir / "tuning.sqlite", isolation_level=None)
    )


def test_explain_lists_plans_that_can_be_forced(tmp_path, daemon, transport):
    convctl = Convctl(tmp_path, daemon, transport)
    np.save(tmp_path / "x", np.ones((2, 8, 6, 6), np.float32))
    np.save(tmp_path / "w", np.ones((8, 4, 3, 3), np.float32))
    job = "conv x.npy w.npy --groups 2"
    (report,) = convctl.run_json(f"explain {job}")
    assert {"naive", "repeat(naive)"} <= {plan["plan"] for plan in report["plans"]}
    assert report["multiply_adds"] == 2 * 8 * 4 * 4 * 4 * 9
    assert report["declined"]
    assert all(report["declined"].values())
    assert f" by {get_chosen_plan(report)} on " in convctl.run(f"{job} -o y.npy --report").stderr
    for plan in report["plans"][:8]:
        process = convctl.run(f"{job} -o y.npy --report --solver '{plan['plan']}'")
        assert f" by {plan['plan']} on " in process.stderr
        np.testing.assert_allclose(np.load(tmp_path / "y.npy"), 36, rtol=1e-5)

    text = convctl(f"explain {job}")
    assert re.search(rf"^  \* .* {re.escape(get_chosen_plan(report))}$", text, re.MULTILINE)
    assert "declined by " in text


def test_explain_applies_job_options(tmp_path, daemon):
    convctl = Convctl(tmp_path, daemon)
    (report,) = convctl.run_json(f"explain {JOB} --max-workspace 0")
    assert {plan["workspace_bytes"] for plan in report["plans"]} == {0}
    assert get_chosen_plan(convctl.run_json(f"explain {JOB} --solver naive")[0]) == "naive"
    assert "no solver named nothing" in convctl.expect_failure(f"explain {JOB} --solver nothing")
    assert "cuda:99" in convctl.expect_failure(f"explain {JOB} --device cuda:99")


@pytest.mark.parametrize(
    "job",
    [
        f"{JOB} --with-bias --with-residual --resident-filter --dtype bf16",
        f"{JOB} --dtype i8",
        "deconv-backward-filter --x 1,4,5,5 --w 4,8,3,3 --stride 2",
        "matmul --x 0,4 --w 4,5",
        "bias-backward --x 2,4,9",
    ],
)
def test_bench_times_the_chosen_plan(tmp_path, daemon, transport, job):
    convctl = Convctl(tmp_path, daemon, transport)
    (timed,) = convctl.run_json(f"bench {job}")[0]["plans"]
    assert timed["measured_ns"] > 0
    assert timed["plan"] == get_chosen_plan(convctl.run_json(f"explain {job}")[0])


def test_job_file_shows_progress_and_continues_after_failure(tmp_path, daemon):
    process = Convctl(tmp_path, daemon).run("bench -", input=f"{JOB} --groups 3\n{JOB}\n")
    assert re.findall(r"^\[(\d)/2\] conv ", process.stdout, re.MULTILINE) == ["1", "2"]
    assert "GFLOP/s" in process.stdout
    assert process.returncode == 1
    assert "1 of 2 jobs failed" in process.stderr


def test_tuned_choice_survives_daemon_kill(tmp_path, start_daemon):
    daemon = start_daemon(devices=["cpu"])  # On the emulator, naive can be the fastest.
    convctl = Convctl(tmp_path, daemon)
    reports = convctl.run_json(f"tune {JOB}")
    assert [report["resident_filter"] for report in reports] == [False, True]
    for report in reports:
        times = {
            plan["plan"]: plan["measured_ns"] for plan in report["plans"] if "measured_ns" in plan
        }
        assert times[get_chosen_plan(report)] <= min(times.values()) / 0.97
    daemon.kill()
    with open_store(daemon) as store:
        stored = [plan for (plan,) in store.execute("SELECT plan FROM choices ORDER BY id")]
        assert stored == [get_chosen_plan(report) for report in reports]
        # The cost model never picks these plans, so their use shows that the store decides.
        store.execute("UPDATE choices SET plan = 'naive' WHERE problem NOT LIKE '%resident%'")
        store.execute("UPDATE choices SET plan = 'copy' WHERE problem LIKE '%resident%'")

    daemon.start()
    x, w = np.ones((1, 16, 14, 14), np.float32), np.ones((16, 16, 3, 3), np.float32)
    with daemon.connect() as client:
        job = client.submit.conv(x, w, w[:, 0, 0, 0], padding=1, activation="relu")
        assert job.report()["plan"] == "naive"
        assert client.conv(x, client.upload(w), padding=1)[0, 0, 5, 5] == pytest.approx(144)

        (retuned,) = convctl.run_json(f"tune {JOB} --fresh-filter")
        job = client.submit.conv(x, w, w[:, 0, 0, 0], padding=1, activation="relu")
        assert job.report()["plan"] == get_chosen_plan(retuned) != "naive"


def read_choices(daemon):
    with open_store(daemon) as store:
        return store.execute("SELECT * FROM choices ORDER BY id").fetchall()


def test_released_store_is_preserved_and_applied(tmp_path, start_daemon):
    daemon = start_daemon(devices=["cpu"])
    convctl = Convctl(tmp_path, daemon)
    device_model = convctl.run_json("status")[0]["devices"][0]["model"]
    daemon.stop()
    (daemon.cache_dir / "tuning.sqlite").unlink()
    with open_store(daemon) as store:
        store.executescript((ROOT / "tests/data/store-v1.sql").read_text())
        store.execute("UPDATE choices SET device = ?", [device_model])
    released_rows = read_choices(daemon)
    daemon.start()

    job = "conv --x 1,8,12,12 --w 8,8,3,3"
    (report,) = convctl.run_json(f"explain {job}")
    assert [plan["plan"] for plan in report["plans"] if plan["tuned"]] == ["naive"]
    assert get_chosen_plan(report) == "naive" and "tuning" not in report["declined"]
    assert "naive (tuned)" in convctl(f"explain {job}")
    x, w = np.ones((1, 8, 12, 12), np.float32), np.ones((8, 8, 3, 3), np.float32)
    with daemon.connect() as client:
        assert client.submit.conv(x, w).report()["plan"] == "naive"
        # The newer choice for a resident filter names a removed solver, so the older one applies.
        plans = client.explain.conv(x, client.upload(w))
        assert [(plan["plan"], plan["chosen"]) for plan in plans if plan["tuned"]] == [
            ("convert(naive)", True),
            ("", False),
        ]
    expected = "the tuned choice removed_solver no longer applies: cpu has no solver named removed"
    assert expected in convctl(f"explain {job} --resident-filter")

    (tuned,) = convctl.run_json(f"tune {job} --fresh-filter")
    assert (
        get_chosen_plan(convctl.run_json(f"explain {job}")[0]) == get_chosen_plan(tuned) != "naive"
    )
    assert read_choices(daemon)[:-1] == released_rows


def test_choice_applies_until_its_own_solver_is_disabled(tmp_path, start_daemon):
    daemon = start_daemon(devices=["cpu"])
    convctl = Convctl(tmp_path, daemon)
    convctl(f"tune {JOB} --fresh-filter")
    with open_store(daemon) as store:
        store.execute("UPDATE choices SET plan = 'naive'")

    def explain_without(solver):
        daemon.stop()
        daemon.env["CONVD_DISABLE_SOLVERS"] = solver
        daemon.start()
        return convctl.run_json(f"explain {JOB}")[0]

    assert get_chosen_plan(explain_without("fft")) == "naive"
    report = explain_without("naive")
    assert not any(plan["tuned"] for plan in report["plans"])
    assert re.search("naive no longer applies.*it is disabled", report["declined"]["tuning"])


def test_tune_fails_if_the_choice_cannot_be_stored(tmp_path, start_daemon):
    (tmp_path / "file").touch()
    convctl = Convctl(tmp_path, start_daemon("--cache-dir", tmp_path / "file/cache"))
    assert re.search(
        "cannot be stored.*--cache-dir.*file/cache", convctl.expect_failure(f"tune {JOB}")
    )
    convctl(f"bench --all-plans {JOB}")

    daemon = start_daemon()
    (daemon.cache_dir / "tuning.sqlite").unlink()
    assert "cannot write the tuning store" in Convctl(tmp_path, daemon).expect_failure(
        f"tune {JOB}"
    )


def test_corrupted_store_is_renamed_and_replaced(tmp_path, start_daemon):
    daemon = start_daemon()
    daemon.stop()
    (daemon.cache_dir / "tuning.sqlite").write_bytes(b"rubbish" * 1000)
    daemon.start()
    assert "tuning store set aside" in daemon.read_log()
    (renamed_store,) = daemon.cache_dir.glob("tuning.sqlite.set-aside-*")
    assert renamed_store.read_bytes() == b"rubbish" * 1000
    Convctl(tmp_path, daemon)(f"tune {JOB} --fresh-filter")
    with open_store(daemon) as store:
        assert store.execute("SELECT count(*) FROM choices").fetchone() == (1,)


def test_tune_requires_administrator_and_unrestricted_job(tmp_path, start_daemon):
    daemon = start_daemon(tcp=True)
    tenant = Convctl(tmp_path, daemon, "tcp")
    assert "administrator" in tenant.expect_failure(f"tune {JOB}")
    assert len(tenant.run_json(f"bench --all-plans {JOB}")[0]["plans"]) > 1
    for option in ("--direct", "--solver naive", "--max-workspace 1M"):
        (tmp_path / "jobs").write_text(f"{JOB} {option}")
        assert "every tenant" in Convctl(tmp_path, daemon).expect_failure("tune --file jobs")
    with open_store(daemon) as store:
        assert store.execute("SELECT count(*) FROM choices").fetchone() == (0,)


def test_measurement_counts_against_tenant_memory_limit(tmp_path, start_daemon):
    convctl = Convctl(tmp_path, start_daemon(tcp=True, tenant="memory = 16M"), "tcp")
    large = "matmul --x 4096,4096 --w 4096,4096"
    assert "memory" in convctl.expect_failure(f"bench {large}")
    convctl(f"explain {large}")
    convctl(f"bench {JOB}")


def test_long_measurement_blocks_no_client_and_ends_on_disconnect(tmp_path, start_daemon):
    daemon = start_daemon()
    convctl = Convctl(tmp_path, daemon)
    with daemon.connect() as client:
        baseline_bytes = client.status()["client_bytes"]
        with convctl.start(f"bench {LONG_RUNNING_JOB}") as bench:
            try:
                wait_until(lambda: convctl.run_json("jobs")[0], "the measurement")
                convctl(f"bench {JOB}")
                assert bench.poll() is None
            finally:
                bench.kill()
        wait_until(
            lambda: client.status()["client_bytes"] == baseline_bytes,
            "the measurement's memory to be freed",
        )
        assert convctl.run_json("jobs") == [[]]
    assert "deadline" in convctl.expect_failure(f"bench {LONG_RUNNING_JOB} --deadline 50ms")


def test_daemon_stops_cleanly_during_measurement(tmp_path, start_daemon):
    daemon = start_daemon()
    convctl = Convctl(tmp_path, daemon)
    (tmp_path / "jobs").write_text(f"{JOB}\n" * 10_000)
    with convctl.start("tune jobs") as bench:
        wait_until(lambda: convctl.run_json("jobs")[0], "the measurement")
        assert daemon.stop() == 0
        assert bench.wait() == 1
