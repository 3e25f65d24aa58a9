import os
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest

from tests.support import assert_clean_result, extract, wait_until
from wsi_features.store.claims import Claims, is_claimed, live_claims, long_wait
from wsi_features.store.folder import OutputFolder
from wsi_features.store.identity import digest
from wsi_features.store.leases import Holder
from wsi_features.store.presence import Presence

HOUR = 3600


def shift_time(path, seconds):
    """Stamp the file as a clock would that is so many seconds ahead."""
    moment = time.time() + seconds
    os.utime(path, (moment, moment))


def test_a_living_holder_keeps_its_claim_beyond_the_lease(tmp_path):
    holder = Claims(tmp_path, 1)
    other = Claims(tmp_path, 1)
    assert holder.take("a")
    for _ in range(8):
        assert not other.take("a")
        time.sleep(0.2)
    assert is_claimed("a", live_claims(tmp_path))
    assert not is_claimed("b", live_claims(tmp_path))

    holder.close()
    assert other.take("a")
    other.close()
    assert list(tmp_path.iterdir()) == []


def test_another_worker_may_remove_the_folder_at_any_moment(tmp_path):
    script = "import shutil, sys; print(flush=True)\nwhile True: shutil.rmtree(sys.argv[1], ignore_errors=True)"
    claims = Claims(tmp_path / "work" / "claims", 90)
    was_ever_taken = False
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / "work"], stdout=subprocess.PIPE) as tidier:
        try:
            tidier.stdout.readline()
            deadline = time.monotonic() + 1
            while time.monotonic() < deadline:
                if claims.take("a"):
                    was_ever_taken = True
                claims.release("a")
        finally:
            tidier.kill()

    assert was_ever_taken
    assert claims.take("a")
    claims.close()


def test_a_killed_holder_is_replaced_at_once_even_before_it_is_reaped(tmp_path):
    script = (
        "import pathlib, sys, time\n"
        "from wsi_features.store.claims import Claims\n"
        "claims = Claims(pathlib.Path(sys.argv[1]), 90)\n"
        "print(claims.take('a'), flush=True)\n"
        "time.sleep(60)\n"
    )
    claims = Claims(tmp_path, 90)
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"True\n"
        assert not claims.take("a")
        holder.kill()
        wait_until(lambda: not live_claims(tmp_path), 5)
        assert claims.take("a")
    claims.close()


def test_a_lease_that_its_maker_never_signed_is_taken_over(tmp_path):
    claims = Claims(tmp_path, 90)
    claims.take("a")
    (path,) = tmp_path.iterdir()
    claims.release("a")
    path.touch()
    shift_time(path, -3 * HOUR)

    assert not claims.take("a")  # a host whose clock is behind may be signing it
    assert wait_until(lambda: claims.take("a"), 5)
    claims.close()


def test_a_lease_whose_maker_was_killed_before_signing_is_cleared_on_leaving(tmp_path):
    (tmp_path / "abc.90.lease").touch()
    Claims(tmp_path, 90).close()
    assert list(tmp_path.iterdir()) == []


def lease_of_another_host(folder, seconds):
    claims = Claims(folder, 90)
    claims.take("a")
    (path,) = folder.iterdir()
    claims.close()
    path.write_bytes(Holder("node7", 1, "elsewhere", seconds, "token").encoded())
    return path


def test_a_silent_hosts_claim_lapses_after_its_own_lease(tmp_path):
    lease_of_another_host(tmp_path, 0.5)
    claims = Claims(tmp_path, 90)
    began = time.monotonic()
    assert not claims.take("a")
    assert "process 1 on node7" in long_wait("a", claims.holder("a"))

    wait_until(lambda: claims.take("a"), 5)
    assert time.monotonic() - began >= 0.5
    claims.close()


def test_a_lease_that_we_may_not_remove_does_not_hold_up_the_work(tmp_path, monkeypatch):
    lease_of_another_host(tmp_path, 0.1)
    monkeypatch.setattr(Path, "unlink", Mock(side_effect=PermissionError))
    claims = Claims(tmp_path, 90)
    assert wait_until(lambda: claims.take("a"), 5)
    claims.close()


def test_a_holder_that_was_replaced_leaves_the_new_lease_alone(tmp_path):
    sleeper = Claims(tmp_path, 1)
    sleeper.take("a")
    (path,) = tmp_path.iterdir()
    new = Holder("node7", 1, "elsewhere", 90, "token").encoded()
    path.write_bytes(new)

    time.sleep(0.4)  # long enough for a heartbeat
    sleeper.close()
    assert path.read_bytes() == new


def test_a_folder_that_an_earlier_release_left_stuck_finishes(cohort):
    work = cohort["out"] / ".work"
    for folder, unit_id in [("claims", "s0"), ("claims", "s1"), ("turn", "settings"), ("runs", "0123")]:
        (work / folder).mkdir(parents=True, exist_ok=True)
        path = work / folder / f"{digest(unit_id)[:20]}.90.lease"
        path.write_text("pid=1\nhost=node7\n")
        shift_time(path, -600)

    extract(**cohort)
    assert_clean_result(cohort)


@pytest.fixture
def quick_pulse(monkeypatch):
    monkeypatch.setattr("wsi_features.store.claims.PULSE_SECONDS", 0.05)
    monkeypatch.setattr("wsi_features.store.leases._WATCH_SECONDS", 1)


def lustre_host(folder, hours, *unit_ids):
    """A worker on another host, whose own clock stamps the leases that it writes."""

    class Skewed(Claims):
        def _renew(self, unit_id):
            path = self._path(unit_id)
            new = path.parent.with_name("renewed")  # so that no reader sees it with this host's time
            new.write_bytes(self._me.encoded())
            shift_time(new, hours * HOUR)
            new.replace(path)

    host = Skewed(folder, 90)
    host._me = Holder("node7", 1, "elsewhere", 90, "token")
    for unit_id in unit_ids:
        host.take(unit_id)
        with host._lock:
            host._renew(unit_id)
    return host


@pytest.mark.parametrize("hours", [-5, 5])
def test_a_host_whose_clock_is_hours_off_is_live_until_it_dies(tmp_path, quick_pulse, hours):
    folder = tmp_path / "claims"
    host = lustre_host(folder, hours, "a", "b")
    ours = Claims(folder, 90)
    assert not ours.take("b")
    for live in (live_claims(folder), ours.live()):
        assert is_claimed("a", live)
        assert is_claimed("b", live)
    ours.close()
    assert len(list(folder.iterdir())) == 2

    host._closed.set()  # it dies, without releasing anything
    host._heartbeat.join()
    assert live_claims(folder) == set()
    began = time.monotonic()
    assert Claims(folder, 90).live() == set()
    assert time.monotonic() - began < 1  # it is not watched a second time
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("hours", [-5, 5])
def test_a_run_is_present_whatever_its_clock_says(tmp_path, quick_pulse, hours):
    out = OutputFolder(tmp_path)
    host = lustre_host(out.work / "runs", hours, "run")
    with (
        closing(host),
        closing(Presence(out, 90, print)) as presence,
        presence.settings_lock(threading.Event()) as in_use,
    ):
        assert in_use
