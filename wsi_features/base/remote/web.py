"""A plain web server as a store. An address is sent exactly as it was given, whoever hosts it."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

_BUSY = (429, 500, 502, 503, 504)
_TIMEOUTS = (10, 60)  # to connect, and between two bytes
_CONNECTIONS = 64


class WebStore:
    """A web server behind `get`, the one method of obstore's stores that reading needs.

    Its errors' texts are for `stores.explained`.
    """

    def __init__(self, root: str, query: str, retries: int) -> None:
        self._root = root
        self._query = query
        retry = Retry(
            retries,
            status_forcelist=_BUSY,
            backoff_factor=0.2,
            backoff_max=10,
            raise_on_status=False,
            respect_retry_after_header=False,
        )
        self._session = requests.Session()
        self._session.headers["Accept-Encoding"] = "identity"  # ranges count the stored bytes
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(pool_maxsize=_CONNECTIONS, max_retries=retry))

    def url(self, key: str) -> str:
        return f"{self._root}/{key}?{self._query}".removesuffix("?")

    def get(self, key: str, options: Mapping[str, tuple[int, int]] | None = None) -> "WebResponse":
        """Request an object, or the part of it that `options` has as a "range" of (start, stop)."""
        if not options:
            return WebResponse(self._request(key, {}))
        start, stop = options["range"]
        response = self._request(key, {"Range": f"bytes={start}-{stop - 1}"})
        if response.status_code != requests.codes.partial_content:
            response.close()
            raise OSError("The answer is non-partial.")
        if not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
            response.close()
            raise OSError("The answer has another Content-Range.")
        return WebResponse(response)

    def _request(self, key: str, headers: dict[str, str]) -> requests.Response:
        response = self._session.get(self.url(key), headers=headers, stream=True, timeout=_TIMEOUTS)
        if not response.ok:
            with response:
                body = response.raw.read(2000).decode(errors="replace")
            raise OSError(f"status code: {response.status_code} {response.reason}: {body}")
        return response


class WebResponse:
    """A server's answer, in the form that obstore gives its own."""

    def __init__(self, response: requests.Response) -> None:
        self._response = response

    @cached_property
    def meta(self) -> dict[str, Any]:
        """Return the object's size, or None if the server does not state it, and what tells its versions apart."""
        headers = self._response.headers
        size = headers.get("Content-Range", headers.get("Content-Length", "")).rpartition("/")[2]
        return {
            "size": int(size) if size.isdecimal() else None,
            "e_tag": headers.get("ETag"),
            "last_modified": headers.get("Last-Modified"),
        }

    def stream(self, min_chunk_size: int) -> Iterator[bytes]:
        with self._response:
            yield from self._response.iter_content(min_chunk_size)
