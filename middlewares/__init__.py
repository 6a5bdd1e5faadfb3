"""Ready-made policies, each written against the public API of `pipeline` alone."""

from middlewares.authorize import authorize
from middlewares.budget import budget
from middlewares.cache import cache
from middlewares.circuit_breaker import circuit_breaker
from middlewares.fallback import fallback
from middlewares.guardrail import guardrail
from middlewares.instruct import instruct
from middlewares.log import log
from middlewares.mask import mask
from middlewares.pii import Span, find_pii
from middlewares.rate_limit import rate_limit
from middlewares.redact import redact
from middlewares.retry import retry
from middlewares.timeout import timeout

__all__ = [
    "Span",
    "authorize",
    "budget",
    "cache",
    "circuit_breaker",
    "fallback",
    "find_pii",
    "guardrail",
    "instruct",
    "log",
    "mask",
    "rate_limit",
    "redact",
    "retry",
    "timeout",
]
