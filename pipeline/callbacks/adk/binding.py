"""Works out, once, which of a callback's parameters gets which value."""

from collections.abc import Iterator, Mapping
from inspect import Signature, signature
from typing import Any, NamedTuple, TypeAlias

from pipeline.callbacks.calling import Callback, label

Form: TypeAlias = tuple[str, ...]

_TOOL = ("tool", "args", "tool_context")
_FORMS: dict[str, Form] = {
    "before_agent_callback": ("callback_context",),
    "after_agent_callback": ("callback_context",),
    "before_model_callback": ("callback_context", "llm_request"),
    "after_model_callback": ("callback_context", "llm_response"),
    "on_model_error_callback": ("callback_context", "llm_request", "error"),
    "before_tool_callback": _TOOL,
    "after_tool_callback": (*_TOOL, "tool_response"),
    "on_tool_error_callback": (*_TOOL, "error"),
    "on_agent_start": ("callback_context",),
    "on_agent_finish": ("callback_context", "result"),
    "on_tool_start": _TOOL,
    "on_tool_end": (*_TOOL, "tool_response"),
}


class Bound(NamedTuple):
    """A callback, and the names of the values that it takes."""

    fn: Callback
    form: Form
    by_name: bool

    @property
    def name(self) -> str:
        return label(self.fn)

    def call(self, values: Mapping[str, Any]) -> Any:
        taken = {name: values[name] for name in self.form}
        return self.fn(**taken) if self.by_name else self.fn(*taken.values())


def bind_all(slot: str, given: object) -> tuple[Bound, ...]:
    """The callback, or list of them, that was given for the option named `slot`."""
    listed = () if given is None else given if isinstance(given, list | tuple) else (given,)
    return tuple(_bind(slot, fn) for fn in listed)


def _bind(slot: str, fn: object) -> Bound:
    if not callable(fn):
        raise TypeError(f"{slot} takes a function or a list of them, not a {type(fn).__name__}.")
    declared = signature(fn)
    names = list(declared.parameters)
    forms = list(_forms(slot, names))
    for form in forms:
        if _fits(declared, **dict.fromkeys(form)):
            return Bound(fn, form, True)
        # By position, a parameter that is named for one value must not be given another.
        crossed = any(
            name != value and name in forms[0] for name, value in zip(names, form, strict=False)
        )
        if not crossed and _fits(declared, *form):
            return Bound(fn, form, False)
    raise TypeError(
        f"{label(fn)}({', '.join(names)}) does not fit {slot}. "
        f"Make it take ({', '.join(_FORMS[slot])})."
    )


def _fits(declared: Signature, /, *args: object, **kwargs: object) -> bool:
    try:
        declared.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _forms(slot: str, names: list[str]) -> Iterator[Form]:
    """What a callback with these parameter names may be asking for, the fullest form first."""
    real = _FORMS[slot]
    if "tool" not in real:
        yield real
        if slot == "on_agent_finish":
            yield real[:1]
        return
    # Tutorials put the context first, and give the tool's name in place of the tool.
    first, second, *_ = *names, "", ""
    context_first = "context" in first or "ctx" in first or second == "tool_name"
    named = "tool_name" in names or (context_first and "tool" not in names)
    tool = "tool_name" if named else "tool"
    context = "callback_context" if "callback_context" in names else "tool_context"
    if not context_first:
        yield (tool, "args", context, *real[3:])
        return
    yield (context, tool, "args", *real[3:])
    if real[3:]:
        yield (context, tool, *real[3:])
        yield (context, tool, "args")
