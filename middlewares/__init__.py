"""Ready-made policies, each written against the public API of `pipeline` alone."""

from middlewares.approval import approval
from middlewares.audit import audit
from middlewares.authorize import authorize
from middlewares.budget import budget
from middlewares.cache import cache
from middlewares.cassette import cassette
from middlewares.check_args import check_args
from middlewares.circuit_breaker import circuit_breaker
from middlewares.compact import compact
from middlewares.fallback import fallback
from middlewares.guardrail import guardrail
from middlewares.hide_tools import hide_tools
from middlewares.instruct import instruct
from middlewares.judge import judge
from middlewares.log import log
from middlewares.mask import mask
from middlewares.metrics import Metrics, Stats, metrics
from middlewares.otel import otel
from middlewares.pii import Span, find_pii
from middlewares.provenance import provenance
from middlewares.rate_limit import rate_limit
from middlewares.redact import redact
from middlewares.retry import retry
from middlewares.save_artifacts import save_artifacts
from middlewares.shadow import shadow
from middlewares.timeout import timeout
from middlewares.trim import trim
from middlewares.validate import validate

__all__ = [
    "Metrics",
    "Span",
    "Stats",
    "approval",
    "audit",
    "authorize",
    "budget",
    "cache",
    "cassette",
    "check_args",
    "circuit_breaker",
    "compact",
    "fallback",
    "find_pii",
    "guardrail",
    "hide_tools",
    "instruct",
    "judge",
    "log",
    "mask",
    "metrics",
    "otel",
    "provenance",
    "rate_limit",
    "redact",
    "retry",
    "save_artifacts",
    "shadow",
    "timeout",
    "trim",
    "validate",
]
