"""Slides at addresses: in a real SeaweedFS and on a web server, behind a front that adds faults."""

import re
import shutil
import socket
import sys
import time
from itertools import count

import numpy as np
import pytest
import tifffile

from benchmarks.servers import KEY, SECRET, WEED, Front, client_settings, seaweedfs
from tests.extraction.remote_slides import assert_same_pixels
from tests.made_up_slides import MAKERS, PIXELS, scn, ventana, write_czi, write_zarr
from tests.support import (
    DATA,
    IN_CI,
    assert_clean_result,
    assert_same_outputs,
    extract,
    extract_arguments,
    make_cohort,
    needs_data,
    run,
    running,
    section,
    tissue,
    wait_until,
    work_files,
    write_bag,
    write_slide,
)
from wsi_features import WsiFeaturesError, load_features
from wsi_features.base.remote import stores
from wsi_features.base.remote.address import Access, Address
from wsi_features.cli.main import main
from wsi_features.slides.readers import open_slide
from wsi_features.slides.readers.storage import mirror

pytestmark = pytest.mark.xdist_group("addresses")  # they share one SeaweedFS


@pytest.fixture(scope="module")
def weed(tmp_path_factory):
    if not WEED and not IN_CI:
        pytest.skip("SeaweedFS is not installed; .ci/run installs it")
    with seaweedfs(tmp_path_factory.mktemp("weed")) as server:
        yield server


@pytest.fixture
def s3(weed, monkeypatch, tmp_path):
    """The front of the server. Its `put` uploads a folder, and returns its address."""
    port, files = weed

    def put(folder, bucket="private"):
        prefix = f"{bucket}/{tmp_path.name}"
        paths = [path for path in folder.rglob("*") if path.is_file()]
        files.pipe({f"{prefix}/{path.relative_to(folder)}": path.read_bytes() for path in paths})
        return f"s3://{prefix}"

    with Front(port) as front:
        for name, value in client_settings(front.url).items():
            monkeypatch.setenv(name, value)
        front.put = put
        front.files = files
        yield front


@pytest.fixture
def web(tmp_path):
    with Front(tmp_path) as front:
        yield front


def listed_apart(cohort, **options):
    """The cohort, with a list that lies apart from the slides."""
    folder = cohort["out"].parent / "elsewhere"
    folder.mkdir(exist_ok=True)
    ids = cohort["csv"].read_text().split()[1:]
    (folder / "list.csv").write_text("slide_id\n" + "".join(f"{name}.svs\n" for name in ids))
    return cohort | {"csv": folder / "list.csv"} | options


def striped(folder):
    folder.mkdir()
    tifffile.imwrite(folder / "a.ome.tif", PIXELS, rowsperstrip=50, compression="zlib")
    return folder / "a.ome.tif"


def czi(folder):
    folder.mkdir()
    return write_czi(folder / "a.czi", [[(PIXELS, (0, 0), 0)]])


def zarr_maker(version):
    return lambda folder: write_zarr(folder / "a.zarr", PIXELS.transpose(2, 0, 1), version)


FORMATS = MAKERS | {"scn": scn, "ventana": ventana, "striped": striped, "czi": czi}
FORMATS |= {version: zarr_maker(version) for version in ("0.4", "0.5")}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_has_its_local_pixels_and_identity(s3, tmp_path, monkeypatch, name):
    monkeypatch.setattr(mirror, "_BLOCK", 512)  # or a few blocks would hold all of so small a slide
    local = FORMATS[name](tmp_path / "slides")
    access = Access(scratch=tmp_path / "scratch")

    assert_same_pixels(local, Address.parse(f"{s3.put(local.parent)}/{local.name}", access))
    assert not list((tmp_path / "scratch").iterdir())


@needs_data
@pytest.mark.parametrize(
    "name", ["1065626.svs", "tcga-cr-7395-01a-01-ts1.svs", "test3-TRITC 2 (560).ndpi", "slaid-patch.tif"]
)
def test_real_slides_on_a_web_server(name):
    with Front(DATA / "slides") as front:
        assert_same_pixels(DATA / "slides" / name, Address.parse(f"{front.url}/{name}"))

        front.sent.clear()
        with open_slide(Address.parse(f"{front.url}/{name}")) as slide:
            slide.read_patch(0, 600, 600, 32)
        assert sum(front.sent) < (DATA / "slides" / name).stat().st_size / 2


def test_a_bucket_is_searched_and_every_command_works(s3, tmp_path, capsys):
    slides = tmp_path / "slides"
    out = tmp_path / "out"
    write_slide(slides / "deep" / "er" / "a b.svs", section(), downsamples=(1, 2.01))
    write_zarr(slides / "z.ome.zarr", section().transpose(2, 0, 1))
    write_czi(slides / "c.czi", [[(section(), (0, 0), 0)]])
    MAKERS["dicom"](slides / "series")
    address = s3.put(slides)

    assert main(["check", "--slides", address]) == 0
    assert "4 of 4 slides" in capsys.readouterr().out
    assert main(["tile", "--slides", address, "--out", str(out)]) == 0
    assert list(extract(slides=address, out=out)) == ["a b", "c", "series", "z"]
    extract(slides=slides, out=tmp_path / "near")
    assert_same_outputs(out / "means", tmp_path / "near" / "means")

    assert main(["verify", str(out), "--recompute", "2"]) == 0
    assert "not there" not in capsys.readouterr().out
    assert main(["verify", str(tmp_path / "near"), "--slides", address, "--recompute", "2"]) == 0

    shutil.rmtree(out / "overlays")
    assert main(["report", str(out)]) == 0

    s3.paths.clear()
    assert main(["status", str(out)]) == 0
    assert load_features(out, "z").features.size
    assert not s3.paths
    assert all(outcome.skipped for outcome in extract(slides=slides, out=out).values())


def test_a_run_begun_on_a_disk_resumes_at_an_address(s3, tmp_path):
    cohort = make_cohort(tmp_path, [1100])
    address = s3.put(tmp_path)
    log = tmp_path / "rows"
    with running("extract", *extract_arguments(cohort, checkpoint_seconds=0.1), env={"TEST_ROW_SECONDS": "0.02"}):
        wait_until(lambda: work_files(cohort["out"], ".part"))

    arguments = extract_arguments(listed_apart(cohort, slides=address))
    assert run("extract", *arguments, env={"TEST_ROW_LOG": str(log)}).returncode == 0
    assert 0 < log.stat().st_size < 17 * 17  # a byte for each row that was embedded
    assert_clean_result(cohort)


def test_only_the_needed_tiles_are_fetched_in_few_requests(web, tmp_path):
    path = write_slide(tmp_path / "a.svs", np.tile(PIXELS[:512, :512], (8, 8, 1)), compression=None)
    write_bag(tmp_path / "bags" / "a.h5", [(x, y) for x in range(1024, 4096, 128) for y in range(0, 2048, 128)], 128)
    (tmp_path / "list.csv").write_text(f"path\n{web.url}/a.svs\n")

    assert extract(csv=tmp_path / "list.csv", bags=tmp_path / "bags", out=tmp_path / "out")["a"].patches == 384
    assert 0.375 < sum(web.sent) / path.stat().st_size < 0.375 * 1.3  # the bag covers 3/8 of the slide
    assert len(web.sent) < 60


def test_listings_are_paged(s3, tmp_path):
    s3.files.pipe({f"private/{tmp_path.name}/{number:04}.txt": b"x" for number in range(1001)})
    write_slide(tmp_path / "slides" / "last.svs", section())
    assert list(extract(slides=s3.put(tmp_path / "slides"), out=tmp_path / "out")) == ["last"]
    assert any("continuation-token" in path for path in s3.paths)


def test_credentials_from_a_profile_or_none_for_a_public_bucket(s3, tmp_path, monkeypatch):
    write_slide(tmp_path / "slides" / "a.svs", section())
    private = s3.put(tmp_path / "slides", "private")
    public = s3.put(tmp_path / "slides", "public")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)

    with pytest.raises(WsiFeaturesError, match=r"no credentials.*--anonymous"):
        extract(slides=public, out=tmp_path / "out")
    assert extract(slides=public, out=tmp_path / "out", anonymous=True)["a"].state == "done"
    assert main(["verify", str(tmp_path / "out"), "--recompute", "1"]) == 0
    with pytest.raises(WsiFeaturesError, match=r"is denied.*AWS_PROFILE"):
        extract(slides=private, out=tmp_path / "out", anonymous=True)

    (tmp_path / "keys").write_text(f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert extract(slides=private, out=tmp_path / "out")["a"].skipped


def test_each_refusal_has_its_own_remedy_and_no_key_is_printed_or_stored(s3, tmp_path):
    write_slide(tmp_path / "slides" / "a.svs", section())
    key = s3.put(tmp_path / "slides").removeprefix("s3://") + "/a.svs"
    good = s3.files.url(key)
    expired = s3.files.url(key, expires=1)
    forged = re.sub(r"(Signature=)[^&]", r"\1zz", good)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        closed = f"http://me:password@127.0.0.1:{unused.getsockname()[1]}/a.svs"
    rows = {"good": good, "expired": expired, "denied": forged, "missing": f"s3://{key}.svs", "unreachable": closed}
    lines = "".join(f"{name},{url},{url}\n" for name, url in rows.items())
    (tmp_path / "list.csv").write_text("slide_id,path,link\n" + lines)
    time.sleep(2)

    outcomes = extract(csv=tmp_path / "list.csv", out=tmp_path / "out")
    assert outcomes.pop("good").state == "done"
    assert len({outcome.remedy for outcome in outcomes.values()}) == 4
    assert "has expired" in outcomes["expired"].reason
    assert "denied" in outcomes["denied"].reason
    assert "not found" in outcomes["missing"].reason
    assert "reach" in outcomes["unreachable"].reason

    (tmp_path / "list.csv").write_text("slide_id,path,link\n" + lines.rpartition("unreachable")[0])
    arguments = extract_arguments({"csv": tmp_path / "list.csv", "out": tmp_path / "out"})
    commands = [["extract", "--debug", *arguments], ["check", "--json", *arguments]]
    commands += [[name, tmp_path / "out"] for name in ("status", "verify", "report")]
    commands += [["submit", "--dry-run", "--slides", good]]
    results = [run(*words) for words in commands]
    said = "".join(result.stdout + result.stderr for result in results).encode()
    stored = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert not re.search(f"Signature=|password|{KEY}|{SECRET}".encode(), said + stored)
    assert b"a.svs?..." in stored


def asks_for_tiles_of_s0(request):
    start, last = map(int, re.findall(r"\d+", request.headers["Range"] or "0-0"))
    return last - start > 100_000 and "s0" in request.path


@pytest.fixture
def large(tmp_path, web):
    cohort = make_cohort(tmp_path, [1100, 300])
    write_slide(tmp_path / "s0.svs", tissue(1100, 1100), compression=None)
    return listed_apart(cohort, slides=web.url)


def test_passing_errors_are_retried(web, large, monkeypatch):
    monkeypatch.setattr(stores, "RETRIES", 8)
    numbers = count()
    web.fault = lambda _: (503, "busy") if next(numbers) % 5 == 1 else None
    extract(**large)
    assert_clean_result(large)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda _: (500, ""), "keeps answering 500"),
        (lambda _: "cut", "only a part"),
        (lambda _: (403, "<Code>ExpiredToken</Code>"), "has expired"),
        (lambda _: (404, ""), "does not exist"),
        (lambda path: path.touch(), "changed while it was being read"),
    ],
)
def test_a_fault_in_mid_run_fails_that_slide_and_loses_no_patch(web, large, tmp_path, fault, words):
    web.fault = lambda request: fault(tmp_path / "s0.svs") if asks_for_tiles_of_s0(request) else None
    outcomes = extract(**large, max_bad_patches=1)
    assert words in outcomes["s0"].reason
    assert outcomes["s1"].state == "done"

    web.fault = lambda _: None
    extract(**large)
    assert_clean_result(large)


def test_a_fault_at_any_request_never_gives_other_features(web, tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "_BLOCK", 8192)
    write_slide(tmp_path / "a.svs", section(), downsamples=(1, 2.01, 4))
    (tmp_path / "list.csv").write_text(f"path\n{web.url}/a.svs\n")
    options = {"csv": tmp_path / "list.csv", "mpp": 1, "patch_size": 64, "max_bad_patches": 1}
    extract(**options, out=tmp_path / "whole")

    for failing in range(len(web.paths)):
        numbers = count()
        web.fault = lambda _, numbers=numbers, failing=failing: (403, "") if next(numbers) == failing else None
        outcome = extract(**options, out=tmp_path / str(failing))["a"]
        if outcome.state == "done":
            assert_same_outputs(tmp_path / str(failing) / "means", tmp_path / "whole" / "means")
        else:
            assert "denied" in outcome.reason


def test_a_server_that_ignores_ranges_is_asked_for_each_slide_once(web, large, tmp_path):
    web.fault = lambda _: "no ranges"
    assert "Raise --scratch-gb" in extract(**large, scratch_gb=0.001)["s0"].remedy

    web.paths.clear()
    extract(**large)
    assert web.paths.count("/s0.svs") == 3  # two to learn its size, whose answers are dropped
    assert_clean_result(large)


def test_a_replaced_object_is_noticed(s3, tmp_path):
    write_slide(tmp_path / "slides" / "a.svs", section())
    extract(slides=s3.put(tmp_path / "slides"), out=tmp_path / "out")

    write_slide(tmp_path / "slides" / "a.svs", section()[::-1].copy())
    assert "another slide" in extract(slides=s3.put(tmp_path / "slides"), out=tmp_path / "out")["a"].reason


@pytest.mark.parametrize(("scheme", "variable"), [("gs", "GOOGLE_BASE_URL"), ("az", "AZURE_STORAGE_ENDPOINT")])
def test_the_other_providers_clients_read_from_a_plain_server(web, tmp_path, monkeypatch, scheme, variable):
    monkeypatch.setenv(variable, web.url)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "madeup")
    local = write_slide(tmp_path / "bucket" / "a.svs", section())
    assert_same_pixels(local, Address.parse(f"{scheme}://bucket/a.svs", Access(anonymous=True)))


def test_what_cannot_be_an_address_says_so(web, tmp_path, monkeypatch):
    for options, words in (({"slides": web.url}, "cannot list"), ({"bags": web.url}, "--bags cannot be an address")):
        with pytest.raises(WsiFeaturesError, match=words):
            extract(**options, out=tmp_path / "out")

    monkeypatch.setitem(sys.modules, "obstore.store", None)
    (tmp_path / "list.csv").write_text(f"path\n{web.url}/a.svs\n")
    with pytest.raises(WsiFeaturesError, match=r"\[remote\]"):
        extract(csv=tmp_path / "list.csv", out=tmp_path / "out")


def test_a_zarr_on_a_web_server(web, tmp_path):
    local = write_zarr(tmp_path / "a b.zarr", PIXELS.transpose(2, 0, 1))
    assert_same_pixels(local, Address.parse(f"{web.url}/a b.zarr"))
