"""What providers report and their SDKs raise, as our failures. No SDK is imported.

These failures have no `cause`: an SDK's exception holds the request, and may print the key.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from math import isfinite
from textwrap import shorten
from time import time
from typing import Any

from pipeline.values.failures import Blocked, HookError, ModelError
from pipeline.values.frozen import EMPTY, as_text

REFUSED = "The model's provider refused this request."
WITHHELD = "The model's provider withheld this answer."

_BLOCKS = {
    *("content_filter", "content_policy_violation", "image_content_policy_violation"),
    *("invalid_prompt", "moderation_blocked", "bio_policy", "cyber_policy"),
}
_PASSING = {408, 409, 429, 499}
# An error in a stream has no status, only a code or a type. These say that the request is at fault.
_LASTING = {
    *("context_length_exceeded", "exceed_context_size_error", "request_too_large"),
    *("invalid_request_error", "authentication_error", "permission_error", "not_found_error"),
    *("invalid_api_key", "model_not_found", "invalid_image", "invalid_image_format"),
    *("invalid_image_url", "invalid_base64_image", "image_too_large", "unsupported_parameter"),
}
# No wait cures these, though they may come as a 429.
_UNPAID = {"insufficient_quota", "billing_error", "billing_hard_limit_reached"}
_UNPAID_WORDS = ("credits are depleted", "prepayment", "prepaid", "spending cap", "credit balance")
_KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")
# By name, as each SDK has an HTTP library of its own.
_LOST = {
    *("ConnectionError", "TimeoutError", "TransportError", "APIConnectionError"),
    *("ClientConnectionError", "ClientPayloadError", "SSLError"),
}
_GARBLED = {"JSONDecodeError", "UnknownApiResponseError", "APIResponseValidationError"}


def failure_of(
    error: BaseException, *, key: str | None = None, otherwise: HookError | None = None
) -> HookError:
    """The failure for an exception of openai, anthropic, google-genai or httpx.

    It is `Blocked`, or a `ModelError` that says whether and when to retry. An exception that a
    framework raised `from` one of those gives the same. Any other gives `otherwise`, by default a
    `ModelError` that names its type. The message has neither `key` nor the request's own keys.
    """
    if isinstance(error, HookError):
        return error
    chain = list(_causes(error))
    keys = [key or "", *(sent for link in chain for sent in _keys_sent(link))]
    for link in reversed(chain):  # The SDK's own exception knows the most.
        if report := _report(link):
            headers = getattr(getattr(link, "response", None), "headers", None)
            return reported(*report, headers=headers or EMPTY, keys=keys)
    kinds, name = {kind for link in chain for kind in _kinds(link)}, type(error).__name__
    if "GoogleAuthError" in kinds:
        return ModelError(
            f"Google's credentials failed ({name}). Pass `credentials`, or run "
            "`gcloud auth application-default login`.",
            retryable="TransportError" in kinds,
        )
    if kinds & _LOST:
        message = f"The connection to the model failed ({name}). Check the network and `base_url`."
        return ModelError(message, retryable=True)
    if kinds & _GARBLED:
        return malformed(error)
    retryable = getattr(error, "is_retryable", False) is True
    return otherwise or ModelError(f"The model raised {name}.", retryable=retryable)


def malformed(error: BaseException) -> ModelError:
    """The failure for an answer that could not be parsed."""
    name = type(error).__name__
    message = f"The model's answer was malformed ({name}). If that lasts, check `base_url`."
    return ModelError(message, retryable=True)


def broken_off() -> ModelError:
    """The failure for an answer that stops short of its end."""
    return ModelError("The model's answer was broken off.", retryable=True)


def unnamed_call() -> ModelError:
    """The failure for a tool call that has no name."""
    return ModelError("The model began a tool call and named no tool.", retryable=True)


def reported(
    status: object, body: Any, *, headers: Mapping[str, str] = EMPTY, keys: Iterable[str] = ()
) -> HookError:
    """The failure for any provider's error body. In a stream, there is no error `status`."""
    error = _error_in(body)
    codes = {str(error.get("code")), str(error.get("type"))}
    if blocks := codes & _BLOCKS:
        return Blocked(REFUSED, reason=min(blocks))
    if "blocked by content filtering" in str(error.get("message")):  # Anthropic gives no code.
        return Blocked(WITHHELD, reason="content_filter")
    code = next((n for n in (status, error.get("code")) if isinstance(n, int) and n >= 300), None)
    text = _explanation(error) if code != 401 else "Check the API key."  # It quotes part of it.
    for key in keys:
        if len(key) > 4:
            text = text.replace(key, "[API key]")
    wait = _seconds(str(_detail(error, "RetryInfo").get("retryDelay")))
    if code is None:
        retryable = not codes & _LASTING
    else:
        retryable = code in _PASSING or (code >= 500 and code != 501)
    exhausted = (
        codes & _UNPAID
        or any(words in text.lower() for words in _UNPAID_WORDS)
        or "PerDay" in str(_detail(error, "QuotaFailure"))  # Its retryDelay is still only seconds.
    )
    return ModelError(
        f"The model's provider answered {code or 'with an error'}: {shorten(text[:2000], 500)}",
        status=code,
        retryable=retryable and not exhausted,
        retry_after=None if exhausted else retry_after(headers) if wait is None else wait,
    )


def retry_after(headers: Mapping[str, str]) -> float | None:
    """How long a response's headers ask us to wait."""
    milliseconds = _seconds(headers.get("retry-after-ms", ""))
    if milliseconds is not None:
        return milliseconds / 1000
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(parsedate_to_datetime(value).timestamp() - time(), 0)
    return _seconds(value)


def _seconds(text: str) -> float | None:
    """A wait written as "34.4" or "34.4s"."""
    with suppress(ValueError):
        number = float(text.removesuffix("s"))
        if isfinite(number):
            return max(number, 0)
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):  # A chain may be a circle.
        if error is not None:
            yield error
            error = error.__cause__


def _kinds(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def _report(error: Any) -> tuple[object, Any] | None:
    """The status and the body, if the exception is a provider's own report."""
    kinds = _kinds(error)
    if isinstance(getattr(error, "status_code", None), int):
        return error.status_code, getattr(error, "body", None)
    if "APIError" in kinds and hasattr(error, "details") and not hasattr(error, "body"):  # Google
        return getattr(error, "code", None), error.details
    if "APIError" in kinds and getattr(error, "body", None):  # openai, inside a stream
        return None, error.body
    if "HTTPStatusError" in kinds:
        with suppress(ValueError, RuntimeError):  # It is no JSON, or was never read.
            return error.response.status_code, error.response.json()
        return error.response.status_code, None
    return None


def _keys_sent(error: Any) -> list[str]:
    with suppress(AttributeError, RuntimeError):  # httpx raises the second if there is no request.
        holder = getattr(error, "response", error)
        headers = (getattr(holder, "request_info", None) or holder.request).headers
        return [headers.get(name, "").removeprefix("Bearer ") for name in _KEY_HEADERS]
    return []


def _error_in(body: Any) -> Mapping[str, Any]:
    match body:
        case [first, *_]:
            return _error_in(first)
        case {"error": dict(error)}:
            return error
        case dict():
            return body
    return {"message": body}


def _explanation(error: Mapping[str, Any]) -> str:
    said = error.get("message") or error.get("detail") or error.get("error")
    text = as_text(said or "It gave no reason.") if not isinstance(said, bytes) else repr(said)
    match error:
        case {"metadata": {"raw": raw}} if raw:  # OpenRouter's own message says only who failed.
            return f"{text}: {as_text(raw)}"
    return text


def _detail(error: Mapping[str, Any], kind: str) -> Mapping[str, Any]:
    """One of the typed details of a Google error."""
    details = error.get("details")
    for detail in details if isinstance(details, list) else ():
        if isinstance(detail, dict) and str(detail.get("@type")).endswith(f".{kind}"):
            return detail
    return EMPTY
