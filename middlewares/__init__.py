"""Ready-made policies, each written against the public API of `pipeline` alone."""

from middlewares.cache import cache
from middlewares.pii import Span, find_pii
from middlewares.retry import retry

__all__ = ["Span", "cache", "find_pii", "retry"]
