"""Ready-made policies, each written against the public API of `pipeline` alone."""

from middlewares.authorize import authorize
from middlewares.cache import cache
from middlewares.guardrail import guardrail
from middlewares.instruct import instruct
from middlewares.log import log
from middlewares.mask import mask
from middlewares.pii import Span, find_pii
from middlewares.redact import redact
from middlewares.retry import retry

__all__ = [
    "Span",
    "authorize",
    "cache",
    "find_pii",
    "guardrail",
    "instruct",
    "log",
    "mask",
    "redact",
    "retry",
]
