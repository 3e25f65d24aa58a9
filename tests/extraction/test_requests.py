"""What is asked of a server, and how its answers are read."""

import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.servers import client_settings
from tests.extraction.remote_slides import assert_same_pixels
from tests.support import section, write_slide
from wsi_features import WsiFeaturesError
from wsi_features.base.remote import lookahead
from wsi_features.base.remote.address import Access, Address
from wsi_features.slides.readers.storage import mirror


@given(st.lists(st.tuples(st.integers(0, 3 << 20), st.integers(1, 1 << 20)), max_size=40))
def test_joined_requests_cover_every_range_with_little_waste(ranges):
    requests = list(mirror._joined(sorted(ranges), 0.2))
    for offset, size in ranges:
        assert any(start <= offset and offset + size <= start + length for start, length in requests)
    assert sum(size for _, size in requests) <= 1.2 * sum(size for _, size in ranges)


def test_fetching_ahead_is_bounded():
    ahead = lookahead.Lookahead(lambda number: number, [1 << 20] * 1000)
    for number in range(1000):
        assert ahead.get(number) == number
        assert len(ahead._fetched) <= 163
    assert ahead.get(3) == 3


@pytest.mark.parametrize(
    "host",
    ["b.s3.eu-west-1.amazonaws.com", "s3.amazonaws.com", "a.blob.core.windows.net", "a.r2.cloudflarestorage.com"],
)
def test_a_signed_address_at_a_clouds_host_is_a_plain_web_address(host):
    """No request is sent."""
    text = f"https://{host}/c/a%2Fb%2Bc+d.svs?X-Amz-Signature=a%2Fb&sig=c%2B"
    address = Address.parse(text)
    assert address.store.url(address.key) == text
    assert address.name == "b+c+d.svs"
    assert type(address.as_prefix()[0]).__name__ == "HTTPStore"


@contextmanager
def answering(respond):
    """A server on loopback that answers with `respond(request)`: a status, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = respond(self)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("total", ["stated", "unknown", "no ranges"])
def test_an_encoded_path_is_sent_as_it_is_and_an_answer_needs_no_length(tmp_path, total):
    local = write_slide(tmp_path / "a.svs", section())
    paths = set()
    data = local.read_bytes()

    def respond(request):
        paths.add(request.path)
        if total == "no ranges" or not request.headers["Range"]:
            return 200, {}, data
        first, last = map(int, re.findall(r"\d+", request.headers["Range"]))
        size = len(data) if total == "stated" else "*"
        return 206, {"Content-Range": f"bytes {first}-{last}/{size}"}, data[first : last + 1]

    with answering(respond) as url:
        assert_same_pixels(local, Address.parse(f"{url}/o/a%2Fb%2Bc d.svs?alt=media", Access(scratch=tmp_path / "s")))
    assert paths == {"/o/a%2Fb%2Bc%20d.svs?alt=media"}


LISTING = b"<ListBucketResult><CommonPrefixes><Prefix>a//</Prefix></CommonPrefixes></ListBucketResult>"


@pytest.mark.parametrize(
    ("status", "body", "ask", "words"),
    [
        (200, LISTING, Address.listing, "cannot be listed, because of the key a//"),
        (403, b"<Error><Code>InvalidObjectState</Code></Error>", Address.stat, "is archived"),
        (403, b"<Error><Code>AccessDenied</Code></Error>", Address.stat, "AWS_REQUEST_PAYER=requester"),
    ],
)
def test_what_s3_answers_of_odd_keys_archives_and_payment(monkeypatch, status, body, ask, words):
    payers = []

    def respond(request):
        payers.append(request.headers["x-amz-request-payer"])
        return status, {"Content-Length": len(body)}, body

    with answering(respond) as url:
        for name, value in (client_settings(url) | {"AWS_REQUEST_PAYER": "requester"}).items():
            monkeypatch.setenv(name, value)
        with pytest.raises(WsiFeaturesError, match=words):
            ask(Address.parse("s3://bucket/a"))
    assert payers == ["requester"]
