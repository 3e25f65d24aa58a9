"""Connecting to a bucket or a server, and saying what went wrong without the client's words, which hold keys."""

import os
import re
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.error import HTTPError

from wsi_features.base import liveness
from wsi_features.base.errors import RemoteError, WsiFeaturesError, missing_extra

RETRIES = 7  # with waits that double from 0.2 s, for a minute at most
_CLIENT = {"allow_http": True, "connect_timeout": "10s", "read_timeout": "60s", "timeout": "6h"}
_CREDENTIALS = {
    "s3": "Check AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    "gs": "Check GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`",
    "az": "Check AZURE_STORAGE_ACCOUNT_NAME, and AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN",
}


class Missing(RemoteError):
    """There is no such object or bucket."""


class Unreachable(RemoteError):
    """The server does not answer, or keeps answering with an error."""


class IgnoresRanges(RemoteError):
    """The server sent the whole object when it was asked for a part."""


class PastTheEnd(RemoteError):
    """The range that was asked for lies beyond the object's end."""


def connect(root: str, query: str, anonymous: bool) -> Any:
    """Make the store of a bucket or a server. `root` includes any password."""
    scheme, _, bucket = root.partition("://")
    try:
        from obstore.store import from_url

        from wsi_features.base.remote.web import WebStore
    except ImportError as error:
        raise missing_extra("remote", "A slide at an address") from error
    if scheme not in _CREDENTIALS:
        return WebStore(root, query, RETRIES)
    settings = _client_settings()
    if anonymous:
        settings["skip_signature"] = True
    try:
        if scheme == "s3":
            settings |= _aws_settings(bucket, anonymous)
        return from_url(root, **settings)
    except WsiFeaturesError:
        raise
    except Exception:  # noqa: BLE001
        raise RemoteError(f"The settings for {root} are incomplete or wrong.", _access_remedy(root)) from None


def web_folder(url: str) -> Any:
    """Make an obstore store for a folder on a web server. `from_url` would drop the signature at a cloud's host."""
    from obstore.store import HTTPStore

    return HTTPStore.from_url(url, **_client_settings())


def _client_settings() -> dict[str, Any]:
    backoff = {"init_backoff": timedelta(seconds=0.2), "max_backoff": timedelta(seconds=10), "base": 2}
    retrying = {"max_retries": RETRIES, "retry_timeout": timedelta(minutes=1), "backoff": backoff}
    return {"client_options": _CLIENT, "retry_config": retrying}


@contextmanager
def asking(what: object, passing: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Explain whatever goes wrong in a request for `what`, whose text is an address without secrets."""
    try:
        yield
    except WsiFeaturesError:
        raise
    except passing:
        raise
    except Exception as error:  # noqa: BLE001
        raise explained(error, str(what)) from None
    liveness.working.set()


def explained(error: Exception, where: str) -> RemoteError:
    """Put a client's error into our words. The clients tell most causes apart only in their messages."""
    # An object's own name must not be taken for a cause.
    message = re.sub(r'\w+://\S+|[Pp]ath:? "[^"]*"|(location|url:) \S+', "", str(error))
    text = f"{type(error).__name__} {message}"

    def says(pattern: str) -> bool:
        return bool(re.search(pattern, text, re.IGNORECASE))

    if says(r"expired|not valid in the specified time frame"):
        return RemoteError(f"The key or the signed address for {where} has expired.", "Renew it, and run again.")
    if says(r"InvalidObjectState|BlobArchived|BlobBeingRehydrated"):
        return RemoteError(
            f"{where} is archived, so it cannot be read.", "Restore it from cold storage, and run again."
        )
    if says(r"UserProjectMissing|requester pays bucket"):
        return RemoteError(f"The bucket of {where} makes the reader pay, which works only on S3.", "Copy the slides.")
    if says(r"EmptySegment|BadSegment|InvalidPath|empty path segment|illegal character sequence"):
        return _odd_key(error, where)
    if says(r"NotFound|status code: 404|404 Not Found|NoSuchBucket"):
        return Missing(f"{where} does not exist.", "Check the address.")
    if says(
        r"PermissionDenied|Unauthenticated|status code: 40[13]|40[13] (Unauthorized|Forbidden)|token request|credential"
    ):
        return RemoteError(f"Access to {where} is denied.", _access_remedy(where))
    if says(r"non-partial|NotPartial|not support range|RangeNotSupported"):
        return IgnoresRanges(f"The server of {where} does not serve ranges.", "Copy the slide to a disk.")
    if says(r"status code: 416|416 Range|InvalidRange|Wanted range starting at"):
        return PastTheEnd(f"{where} is shorter than it was.", "Run again once it is complete.")
    if says(r"redirect without|AuthorizationHeaderMalformed"):
        return RemoteError(f"The bucket of {where} is in another region.", "Set AWS_REGION to the bucket's.")
    status = re.search(r"status code: (\d{3}[\w ]*)", text)
    if status:
        return Unreachable(
            f"The server of {where} keeps answering {status[1]}.", "Run again later; saved work is kept."
        )
    if says(r"body|Content-Range|UnexpectedRange|IncompleteRead|ChunkedEncoding"):
        return RemoteError(f"The server sent only a part of what was asked of {where}.", "Run again.")
    return Unreachable(f"Cannot reach {where}.", "Check the network, any proxy and the endpoint, and run again.")


def _odd_key(error: Exception, where: str) -> RemoteError:
    """Explain a key that the client refuses. It is the one asked for, or one that turned up in a listing."""
    match = re.search(r'Path "([^"]*)"', str(error))
    key = match[1] if match else "of an object"
    action = "read" if match and key in where else "listed"
    return RemoteError(
        f"{where} cannot be {action}, because of the key {key}, which has an empty or odd part such as //.",
        "Rename that object, or give each slide's whole address in the list, which needs no search.",
    )


def _access_remedy(where: str) -> str:
    scheme = where.partition(":")[0]
    if scheme not in _CREDENTIALS:
        return "Check the address; a signed one needs its whole query."
    remedy = f"{_CREDENTIALS[scheme]}. For a public bucket, add --anonymous."
    if scheme == "s3":
        remedy += " For a requester-pays bucket, set AWS_REQUEST_PAYER=requester."
    return remedy


def _aws_settings(bucket: str, anonymous: bool) -> dict[str, Any]:
    # obstore reads only the variables. botocore also knows profiles, SSO and roles.
    try:
        from botocore.session import Session
    except ImportError as error:
        raise missing_extra("remote", "A slide at an s3:// address") from error
    session = Session()
    profile = session.get_scoped_config()
    endpoint = (
        os.environ.get("AWS_ENDPOINT_URL_S3")
        or os.environ.get("AWS_ENDPOINT_URL")
        or os.environ.get("AWS_ENDPOINT")
        or profile.get("endpoint_url")
    )
    region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
    settings: dict[str, Any] = {}
    if endpoint:
        settings["endpoint"] = endpoint
    else:
        region = _region_of(bucket) or region
    if region:
        settings["region"] = region
    if anonymous:
        return settings
    credentials = session.get_credentials()
    if credentials is None:
        raise RemoteError(f"There are no credentials for s3://{bucket}.", _access_remedy("s3:"))

    def current_keys() -> dict[str, Any]:
        keys = credentials.get_frozen_credentials()
        expiry = datetime.now(UTC) + timedelta(minutes=10)
        return {"access_key_id": keys[0], "secret_access_key": keys[1], "token": keys[2], "expires_at": expiry}

    return settings | {"credential_provider": current_keys}


def _region_of(bucket: str) -> str | None:
    # Amazon names it to anyone, even in a refusal, and obstore does not follow its redirection.
    request = urllib.request.Request(f"https://s3.amazonaws.com/{bucket}", method="HEAD")
    with suppress(OSError):
        try:
            answer = urllib.request.urlopen(request, timeout=10)
        except HTTPError as error:
            answer = error
        with answer:
            return answer.headers.get("x-amz-bucket-region")
    return None
