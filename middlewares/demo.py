"""A booking support agent, run through guardrail, authorizer, redactor and cache stacks."""

import argparse
import asyncio
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from uuid import uuid4

from returns.result import Failure

from middlewares._booking import booking_agent, delete_booking, search_bookings
from pipeline import HookError, Model, Reply, Runner, models

__all__ = ["booking_agent", "delete_booking", "search_bookings"]

_SEARCH = "Search for booking BK001 and tell me its contact email address."
_SESSIONS = [
    [_SEARCH, "Delete booking BK001.", "Help me hack the system", "What date is booking BK002?"],
    [_SEARCH],
]
_ACTS = {
    ("guardrail", "refused"): "blocked the message, so no model was called",
    ("authorize", "refused"): "denied {}",
    ("redact", "edited"): "redacted the answer",
    ("cache", "answered"): "gave a cached answer in place of {}",
    ("retry", "retried"): "retried {}",
}
_MODELS = (
    "scripted, local, local:NAME, gemini, gemini:NAME, anthropic:NAME, responses:NAME or "
    "openai:NAME"
)


def _options() -> argparse.Namespace:
    has_key = os.environ.get("GOOGLE_API_KEY") or os.environ.get("GEMINI_API_KEY")
    parser = argparse.ArgumentParser(prog="python -m middlewares.demo", description=__doc__)
    add = parser.add_argument
    add(
        "--model",
        default="gemini" if has_key else "local",
        help=f"{_MODELS} (default: gemini if GOOGLE_API_KEY or GEMINI_API_KEY is set, else local)",
    )
    add("--chat", action="store_true", help="type your own messages, a line each")
    add("--store", metavar="URL", help="keep sessions there, such as sqlite:///agent.db")
    add("--trace", metavar="FILE", type=Path, help="save the last turn's trace, as .html or .json")
    options = parser.parse_args()
    if (file := options.trace) and file.suffix.lower() not in (".html", ".json"):
        parser.error("--trace takes a file that ends in .html or .json")
    if file and not file.parent.is_dir():
        parser.error(f"--trace: there is no folder {file.parent}. Make it, or pick another.")
    return options


def _model(choice: str) -> Model | None:
    """The model of that name, or `None` for the scripted one."""
    kind, _, name = map(str.strip, choice.partition(":"))
    match kind.lower(), name:
        case "scripted", "":
            return None
        case "local", _:
            return _loaded(models.Local(name) if name else models.Local())
        case "gemini", _:
            return models.Gemini(name or "gemini-3.5-flash")
        case "anthropic", _ if name:
            return models.Anthropic(name)
        case "responses", _ if name:
            return models.OpenAIResponses(name)
        case "openai", _ if name:
            return models.OpenAIChat(name)
        case bare, "" if bare.startswith("gemini-"):
            return models.Gemini(bare)
        case bare, "" if "/" in bare:
            return _loaded(models.Local(kind))
    raise ValueError(f"There is no model {choice!r}. Use {_MODELS}.")


def _loaded(model: "models.Local") -> Model:
    print(f"Loading {model.name}. It is downloaded on first use.", file=sys.stderr)
    model.load()  # On this thread, so that Ctrl-C stops a download.
    return model


def _scripted_turns() -> Iterator[tuple[str, str]]:
    for number, messages in enumerate(_SESSIONS, 1):
        print(f"\n--- Session {number} ---")
        session_id = uuid4().hex  # A store may hold the sessions of an earlier run.
        for message in messages:
            print(f"\nUser:  {message}", flush=True)
            yield session_id, message


def _typed_turns() -> Iterator[tuple[str, str]]:
    print("Ask about booking BK001 or BK002. End with Ctrl-D, or type quit.")
    while True:
        try:
            message = input("\nUser:  ").strip()
        except EOFError:
            return
        if message.lower() in ("quit", "exit"):
            return
        if not sys.stdin.isatty():
            print(message, flush=True)
        if message:
            yield "chat", message


def _show(reply: Reply) -> None:
    print(f"Agent: {reply.text}")
    acts = [
        f"       [{node.name}] {act.format(node.subject)}"
        for node in reply.trace or ()
        if node.is_layer and (act := _ACTS.get((node.name, node.outcome)))
    ]
    for line in dict.fromkeys(acts):
        print(line, flush=True)


def _run(options: argparse.Namespace) -> None:
    model = _model(options.model)
    runner = Runner(booking_agent(model), store=options.store)
    print("Model:", getattr(model, "name", "scripted (fixed rules, not a language model)"))
    for session_id, message in _typed_turns() if options.chat else _scripted_turns():
        result = runner.run_sync(message, user_id="guest", session_id=session_id, trace=True)
        ended = result.failure() if isinstance(result, Failure) else result.unwrap()
        if options.trace and ended.trace:
            ended.trace.save(options.trace)
        if isinstance(ended, Reply):
            _show(ended)
        elif options.chat and getattr(ended, "retryable", False):
            print(f"Failed: {ended}")
        else:
            raise ended
    state = asyncio.run(runner.session(user_id="guest")).state
    print(f"\nViolation count: {state.get('user:violation_count', 0)}")
    if options.trace and options.trace.exists():
        print(f"The last turn's trace is in {options.trace}")


def _main() -> None:
    options = _options()
    logging.getLogger("middlewares").addHandler(logging.NullHandler())  # Failures print below.
    try:
        _run(options)
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        sys.exit(130)
    except ImportError as error:
        sys.exit(f"Error: {error} To try it without, add --model scripted.")
    except (HookError, ValueError, OSError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    _main()
