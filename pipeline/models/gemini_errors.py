"""What google-genai raises, as failures."""

from typing import Any

from attrs import evolve
from google.auth.exceptions import GoogleAuthError, TransportError
from google.genai.errors import APIError

from pipeline.models.hosted import refused, retry_after, seconds, unreadable
from pipeline.values.failures import ModelError


def failure_of(error: Exception, key: str | None = None) -> ModelError:
    """Whether and when to try again after the SDK raised `error`. The message leaves out `key`."""
    if isinstance(error, APIError):
        return _reported(error, key)
    if isinstance(error, GoogleAuthError):
        return ModelError(
            f"Google's credentials failed ({type(error).__name__}). Pass `credentials`, or run "
            "`gcloud auth application-default login`.",
            retryable=isinstance(error, TransportError),
        )
    if type(error) is ValueError:  # Its own checks of a request. Parsers raise subclasses.
        return ModelError(f"google-genai refused the request: {error}")
    return unreadable(error)


def _reported(error: APIError, key: str | None) -> ModelError:
    wait = seconds(str(_detail(error, "RetryInfo").get("retryDelay")))
    if wait is None:
        wait = retry_after(getattr(error.response, "headers", None) or {})
    failure = refused(error.code, error.message, key, wait)
    if "PerDay" in str(_detail(error, "QuotaFailure")):  # Its retryDelay is still only seconds.
        return evolve(failure, retryable=False, retry_after=None)
    return failure


def _detail(error: APIError, kind: str) -> dict[str, Any]:
    match error.details:
        case {"error": {"details": list(details)}}:
            for detail in details:
                if isinstance(detail, dict) and str(detail.get("@type")).endswith(f".{kind}"):
                    return detail
    return {}
