"""Draws a trace: a block for each call of a stack, and in it a line for each layer."""

from collections.abc import Iterator
from itertools import groupby

from pipeline.explore.diffs import pieces
from pipeline.explore.markup import FAINT, MONO, WRAP, Html, badge, div, element, fold, span, tint
from pipeline.explore.rows import literal
from pipeline.explore.trace import Change, Node, Trace, Verdict
from pipeline.state import Add, Append, Effect, Set

_COLOURS: dict[Verdict, str] = {
    "passed": "grey",
    "edited": "blue",
    "answered": "green",
    "retried": "amber",
    "paused": "purple",
    "refused": "red",
    "failed": "red",
    "crashed": "red",
    "cancelled": "amber",
}
_MAX_QUIET = 4  # More layers than this in a row that did nothing are folded into one line.
_MAX_CHANGES = 6  # Shown at once for a layer: the last, which are of the newest messages.
_MAX_OPEN = 30  # A trace with more lines than this starts with its details closed.
_INDENT = 14


def _lines_of(entry: Node) -> Iterator[Node]:
    """The calls on one stack, in order. What its handler called is on other stacks."""
    waiting = [entry]
    while waiting:
        yield (node := waiting.pop())
        waiting += reversed(node.children) if node.is_layer else ()


def _runs(entry: Node) -> Iterator[tuple[bool, list[Node]]]:
    """The lines of a stack in runs, each with whether to fold it."""
    for quiet, group in groupby(_lines_of(entry), _is_quiet):
        nodes = list(group)
        yield quiet and len(nodes) > _MAX_QUIET, nodes


def _is_quiet(node: Node) -> bool:
    slow = node.own_seconds > 0.01
    return node.is_layer and node.outcome == "passed" and not node.effects and not slow


def _is_loop(node: Node) -> bool:
    """Whether this is only the runner going from one stack to the next."""
    ordinary = node.outcome in ("answered", "passed") and not node.effects
    return not node.is_layer and node.point in ("run", "agent") and ordinary


def _duration(seconds: float) -> str:
    if seconds < 0.001:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def _effect(effect: Effect) -> str:
    match effect:
        case Set(key, value):
            return f"{key} = {literal(value)}"
        case Add(key, amount):
            return f"{key} += {amount}"
        case Append(key, item):
            return f"{key} += [{literal(item)}]"
    return f"del {effect.key}"


def _notes(node: Node) -> Iterator[tuple[str, Change | str]]:
    """What there is to say of a call, beside its outcome."""
    yield from (("in", change) for change in node.payload_diff)
    yield from (("out", change) for change in node.result_diff)
    if node.outcome == "answered" and node.result and (node.is_layer or not node.children):
        yield "out", node.result
    if node.failure and node.outcome not in ("passed", "edited"):
        yield "out", node.failure
    yield from (("state", _effect(effect)) for effect in node.effects)


def text(trace: Trace) -> str:
    """The trace as indented lines."""
    return "\n".join(_stack_text(trace.root, ""))


def _stack_text(entry: Node, indent: str) -> Iterator[str]:
    yield f"{indent}{entry.point} {entry.subject}  {_duration(entry.seconds)}"
    indent += "  "
    for folded, nodes in _runs(entry):
        if folded:
            yield f"{indent}{len(nodes)} layers: passed"
            continue
        for node in nodes:
            if not _is_loop(node):
                yield f"{indent}{node.name}: {node.outcome}  {_duration(node.own_seconds)}"
                notes = list(_notes(node))
                if len(notes) > _MAX_CHANGES:
                    yield f"{indent}  {len(notes) - _MAX_CHANGES} earlier changes"
                for label, note in notes[-_MAX_CHANGES:]:
                    if isinstance(note, Change):
                        sides = (it or "(none)" for it in (note.before, note.after))
                        note = f"{note.where}: {' → '.join(sides)}"
                    yield f"{indent}  {label:5} {note}".replace("\n", f"\n{indent}        ")
            for child in () if node.is_layer else node.children:
                yield from _stack_text(child, indent)


def html(trace: Trace) -> Html:
    """The trace as a waterfall."""
    total = trace.root.seconds or 1.0
    is_open = sum(not _is_quiet(node) for node in trace) <= _MAX_OPEN

    def line(node: Node, depth: int, title: str, outcome: str, seconds: float) -> Html:
        return _line(depth, title, outcome, _bar(node, total, bool(outcome)), _duration(seconds))

    def layer(node: Node, depth: int) -> Html:
        notes, colour = list(_notes(node)), _COLOURS[node.outcome]
        outcome = span(FAINT, "passed") if colour == "grey" else badge(node.outcome, colour)
        name = span(MONO + ("" if node.is_layer else ";font-style:italic"), node.name)
        head = line(node, depth, name, outcome, node.own_seconds)
        if not notes:
            return head
        shown = colour == "red" or (is_open and node.is_layer)
        return _opening(head, _details(notes, depth, colour), is_open=shown)

    def stack(entry: Node, depth: int) -> Iterator[Html]:
        title = span("", element("b", "", entry.point), " ", entry.subject)
        sides = [("in", entry.payload), ("out", entry.result or entry.failure)]
        head = div(
            f"border-top:1px solid {tint('grey', 0.25)}",
            line(entry, depth, title, "", entry.seconds),
        )
        yield _opening(head, _details([it for it in sides if it[1]], depth, "grey"))
        for folded, nodes in _runs(entry):
            if folded:
                title, own = span(FAINT, f"{len(nodes)} layers"), sum(n.own_seconds for n in nodes)
                head = line(nodes[0], depth + 1, title, span(FAINT, "passed"), own)
                names = ", ".join(f"{n.name} {_duration(n.own_seconds)}" for n in nodes)
                yield _opening(head, _details([("", names)], depth + 1, "grey"))
                continue
            for node in nodes:
                if not _is_loop(node):
                    yield layer(node, depth + 1)
                for child in () if node.is_layer else node.children:
                    yield from stack(child, depth + 1)

    hint = "Revealed: this shows what layers removed." if trace.revealed else ""
    return div(
        "",
        *([div("margin-bottom:4px", badge(hint, "red"))] if hint else []),
        *stack(trace.root, 0),
        div(f"{FAINT};font-size:11px;margin-top:4px", "Click a line for its values and diffs."),
    )


def _line(depth: int, title: str, outcome: str, bar: Html, duration: str) -> Html:
    name = (
        f"width:40%;box-sizing:border-box;padding-left:{depth * _INDENT}px;overflow-wrap:anywhere"
    )
    return div(
        "display:flex;align-items:center;padding:1px 0",
        div(name, title),
        div("width:80px;font-size:11px", outcome),
        div("flex:1", bar),
        div(f"width:64px;text-align:right;font-size:11px;{FAINT}", duration),
    )


def _bar(node: Node, total: float, coloured: bool) -> Html:
    left = min(100 * node.start / total, 99.5)
    width = max(min(100 * node.seconds / total, 100 - left), 0.5)
    colour = _COLOURS[node.outcome] if coloured else "grey"
    return div(
        f"margin-left:{left:.1f}%;width:{width:.1f}%;height:{8 if coloured else 3}px;"
        f"border-radius:2px;background-color:{tint(colour, 0.35 if colour == 'grey' else 0.85)}"
    )


def _opening(head: Html, details: Html, is_open: bool = False) -> Html:
    return fold(head, details, style="display:block", is_open=is_open)


def _details(
    notes: list[tuple[str, Change | str]] | list[tuple[str, str]], depth: int, colour: str
) -> Html:
    lines = [
        div(
            "display:flex",
            div(f"width:44px;{FAINT}", label),
            div(f"flex:1;{WRAP}", _diff(note) if isinstance(note, Change) else note),
        )
        for label, note in notes
    ]
    if earlier := lines[:-_MAX_CHANGES]:
        lines[:-_MAX_CHANGES] = [fold(f"{len(earlier)} earlier changes", *earlier, style=FAINT)]
    return div(
        f"{MONO};margin:1px 0 4px {depth * _INDENT}px;padding:3px 8px;"
        f"border-left:2px solid {tint(colour, 0.7)};background-color:{tint('grey', 0.08)}",
        *lines,
    )


def _diff(change: Change) -> Html:
    parts: list[str] = [f"{change.where}: "]
    added = f"text-decoration:none;background-color:{tint('green', 0.26)}"
    for before, after in pieces(change.before, change.after):
        if before == after:
            parts.append(before)
            continue
        parts += [element("del", f"background-color:{tint('red', 0.22)}", before)] if before else []
        parts += [element("ins", added, after)] if after else []
    return span("", *parts)
