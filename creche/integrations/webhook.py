"""A channel that posts notices as Standard Webhooks."""

import base64
import bisect
import email.utils
import json
import time
import urllib.parse
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import final

import creche
from creche.integrations._extras import requires

with requires("webhook"):
    import httpx
    import standardwebhooks

__all__ = ["Endpoint", "Webhooks"]

_LONGEST_RETRY_AFTER = 3600.0
#: The replies with which an endpoint says that it is under too much load.
_OVERLOADED = (429, 502, 503, 504)
#: Bytes. The default is the size that the Standard Webhooks specification advises.
_MAX_BODY, _LEAST_MAX_BODY = 20_000, 1000
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@final
class Endpoint:
    """A receiver. It is sent a signature for each secret, so that it can move to a new one.

    Neither the secrets nor the URL's path and query, which often hold one, are ever shown.
    ``insecure`` allows plain HTTP to another machine. A notice's text is cut to keep the body
    within ``max_body`` bytes.
    """

    def __init__(
        self,
        url: str,
        secret: str,
        *more_secrets: str,
        insecure: bool = False,
        max_body: int = _MAX_BODY,
    ) -> None:
        if not isinstance(max_body, int) or max_body < _LEAST_MAX_BODY:
            raise creche.InvalidInput(
                f"max_body must be a whole number of bytes, at least {_LEAST_MAX_BODY}"
            )
        self._max_body = max_body
        self._url = _url(url, insecure)
        self._signers = [standardwebhooks.Webhook(_key(s)) for s in (secret, *more_secrets)]

    def __repr__(self) -> str:
        return f"<Endpoint {self._url.scheme}://{self._url.netloc.decode()}>"

    def _request(self, notice: creche.Notice) -> httpx.Request:
        body = _body(notice, self._max_body)
        # An imported task's id may hold anything, and a full stop divides what is signed.
        message_id = urllib.parse.quote(notice.key, safe=":").replace(".", "%2E")
        now = datetime.now(UTC)
        headers = creche.trace_headers() | {
            "content-type": "application/json",
            "user-agent": "creche",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(s.sign(message_id, now, body) for s in self._signers),
        }
        return httpx.Request("POST", self._url, headers=headers, content=body)


@final
class Webhooks(creche.Channel):
    """Sends each notice to the endpoint that its ``origin.to`` names.

    An origin often comes from a user or a model, so it only chooses among ``endpoints``. It never
    supplies any part of a URL.
    """

    def __init__(self, endpoints: Mapping[str, Endpoint]) -> None:
        if not (
            isinstance(endpoints, Mapping)
            and endpoints
            and all(isinstance(n, str) and isinstance(e, Endpoint) for n, e in endpoints.items())
        ):
            raise creche.InvalidInput(
                'give endpoints by name, as in {"ops": Endpoint(url, secret)}'
            )
        self._endpoints = {name.strip().casefold(): e for name, e in endpoints.items()}
        if len(self._endpoints) < len(endpoints):
            raise creche.InvalidInput("two endpoints' names differ only in case or spaces")
        self._tls = httpx.create_ssl_context()

    def __repr__(self) -> str:
        return f"<Webhooks to {', '.join(self._endpoints)}>"

    async def send(self, notice: creche.Notice, /) -> None:
        """Try once. The host limits the time, and tries again."""
        name = ((notice.origin and notice.origin.to) or "").casefold()
        if name not in self._endpoints:
            raise creche.SendFailed(
                f"origin.to must name a webhook endpoint: {', '.join(self._endpoints)}", final=True
            )
        request = self._endpoints[name]._request(notice)
        try:
            # Unlike a client, a transport does not log the URL, and it cannot follow a redirect.
            async with httpx.AsyncHTTPTransport(verify=self._tls) as transport:
                response = await transport.handle_async_request(request)
                await response.aclose()  # unread, for it may be endless
        except httpx.TransportError as error:
            # A protocol error quotes the reply, which may in turn quote the request.
            cause = "its reply is not HTTP" if isinstance(error, httpx.ProtocolError) else error
            raise creche.SendFailed(
                f"the webhook {name!r} did not answer ({type(error).__name__}: {cause})"
            ) from None
        if not response.is_success:
            raise _refusal(name, len(request.content), response)


def _body(notice: creche.Notice, limit: int) -> str:
    """The event as JSON of at most ``limit`` bytes, with as much of its text as fits."""
    at = datetime.now(UTC) if notice.at is None else datetime.fromtimestamp(notice.at / 1000, UTC)
    timestamp = at.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    data = creche.as_json(notice)

    def body(length: int) -> str:
        cut = {"text": notice.text[:length], "truncated": True} if length < len(notice.text) else {}
        event = {"type": f"task.{notice.kind}", "timestamp": timestamp, "data": data | cut}
        return json.dumps(event, ensure_ascii=False, separators=(",", ":"))

    # No more characters than bytes can fit, so a long text is never encoded whole.
    most = min(len(notice.text), limit)
    if len((longest := body(most)).encode()) <= limit:
        return longest
    length = bisect.bisect_right(range(most), limit, key=lambda n: len(body(n).encode())) - 1
    if length < 0:
        raise creche.SendFailed(
            f"even with no text, the notice is over the endpoint's max_body of {limit} bytes",
            final=True,
        )
    return body(length)


def _refusal(name: str, size: int, response: httpx.Response) -> creche.SendFailed:
    status = response.status_code
    said = f"the webhook {name!r} answered {status}"
    if status == httpx.codes.GONE:
        said += "; it is sent nothing more until one of its notices is redelivered"
        return creche.SendFailed(said, final=True, hold_recipient=True)
    if status == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
        said += f" to a body of {size} bytes; lower its max_body, and redeliver the notice"
        return creche.SendFailed(said, final=True)
    if response.has_redirect_location:
        said += "; give the endpoint its new URL"
    pause = _retry_after(response.headers.get("retry-after", ""))
    return creche.SendFailed(said, retry_after=pause, hold_recipient=status in _OVERLOADED)


def _retry_after(header: str) -> float | None:
    """The seconds that a ``Retry-After`` asks for, within bounds."""
    if header.isdecimal():
        seconds = float(header)
    else:
        try:
            date = email.utils.parsedate_to_datetime(header)
        except (ValueError, OverflowError):
            return None
        seconds = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
    return min(max(seconds, 0), _LONGEST_RETRY_AFTER)


def _url(text: str, insecure: bool) -> httpx.URL:
    try:
        url = httpx.URL(text.strip())
    except (httpx.InvalidURL, AttributeError, ValueError):
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 1) < 65536:
        raise creche.InvalidInput("an endpoint's URL must be like https://example.com/hook")
    if url.userinfo:
        raise creche.InvalidInput(
            "an endpoint's URL cannot hold a user or password; the signature proves the sender"
        )
    if url.scheme == "http" and url.host not in _LOOPBACK and not insecure:
        raise creche.InvalidInput(
            f"notices to {url.host} would travel unencrypted; use https, or pass insecure=True"
        )
    return url


def _key(secret: str) -> bytes:
    # The library's own decoding skips stray characters, and would sign with what is left.
    try:
        digits = secret.strip().removeprefix("whsec_").rstrip("=")
        key = base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except (AttributeError, TypeError, ValueError):
        key = b""
    if not 24 <= len(key) <= 64:
        raise creche.InvalidInput(
            "a webhook's secret must be whsec_ and then 24 to 64 bytes in base64; "
            'make one with: echo "whsec_$(openssl rand -base64 32)"'
        )
    return key
