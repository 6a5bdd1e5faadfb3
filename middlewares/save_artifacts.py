"""Saves long replies as artifacts."""

from typing import Any

from returns.result import Success

from middlewares._parts.options import check_counts
from pipeline import Context, Handler, Layer, Outcome, describe, streaming

__all__ = ["save_artifacts"]


def save_artifacts(min_length: int = 500, *, name: str = "reply.txt") -> Layer[Any, Any]:
    """Save each reply of `min_length` characters or more as a new version of artifact `name`.

    The metadata has `agent_name`, `invocation_id`, `length` and `saved_at`. On the `run` stack it
    saves what the user gets. On any stack, it saves nothing that an outer `redact` removes.
    """
    check_counts(min_length=min_length)
    if not isinstance(name, str) or not name.strip():
        raise ValueError('`name` must name an artifact, such as "reply.txt" or "user:reply.txt".')

    @describe(
        "save_artifacts", {"min_length": min_length, "name": name}, points=["run", "agent", "model"]
    )
    @streaming
    async def layer(ctx: Context, payload: Any, next: Handler[Any, Any]) -> Outcome[Any]:
        result = await next(ctx, payload)
        if isinstance(result, Success) and len((reply := result.unwrap()).text) >= min_length:
            text = ctx.redacted(reply.message).text
            metadata = {
                "agent_name": getattr(reply, "agent_name", "") or ctx.agent_name,
                "invocation_id": ctx.invocation_id,
                "length": len(text),
                "saved_at": ctx.now.isoformat(),
            }
            await ctx.save_artifact(name, text, metadata=metadata)
        return result

    return layer
