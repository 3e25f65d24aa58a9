import os
import subprocess
import sys
import time

from tests.support import wait_until
from wsi_features.store.claims import Claims, is_claimed, live_claims


def test_a_living_holder_keeps_its_claim_beyond_the_lease(tmp_path):
    holder, other = Claims(tmp_path, 1), Claims(tmp_path, 1)
    assert holder.take("a")
    for _ in range(8):
        assert not other.take("a")
        time.sleep(0.2)
    assert is_claimed("a", live_claims(tmp_path)) and not is_claimed("b", live_claims(tmp_path))
    holder.close()
    assert other.take("a")
    other.close()
    assert list(tmp_path.iterdir()) == []


def test_a_killed_holder_is_replaced_at_once_even_before_it_is_reaped(tmp_path):
    script = (
        "import pathlib, sys, time; from wsi_features.store.claims import Claims;"
        "claims = Claims(pathlib.Path(sys.argv[1]), 90); print(claims.take('a'), flush=True); time.sleep(60)"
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
    os.utime(path, (time.time() - 5,) * 2)
    assert Claims(tmp_path, 90).take("a")


def test_a_lease_whose_maker_was_killed_before_signing_is_cleared_on_leaving(tmp_path):
    (tmp_path / "abc.90.lease").touch()
    Claims(tmp_path, 90).close()
    assert list(tmp_path.iterdir()) == []
