"""Ready-made policies, each written against the public API of `pipeline` alone."""

from middlewares.pii import Span, find_pii

__all__ = ["Span", "find_pii"]
