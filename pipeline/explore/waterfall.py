"""Draws a trace: a block for each call of a stack, and in it a line for each layer."""

from collections.abc import Iterator
from itertools import groupby

from pipeline.explore.markup import (
    FAINT,
    MONO,
    OUTCOME_COLOURS,
    WRAP,
    Html,
    badge,
    div,
    element,
    fold,
    indented,
    span,
    tint,
)
from pipeline.tracing.rows import literal, pieces
from pipeline.values.effects import Add, Append, Effect, Set
from pipeline.values.trace import Change, Node, Trace, gaps

_MAX_QUIET = 4  # More layers than this in a row that did nothing are folded into one line.
_SLOW = 0.01  # Seconds. A layer that takes longer by itself is never folded.
_MAX_CHANGES = 6  # Shown at once for a layer: the last, which are of the newest messages.
_MAX_OPEN = 30  # A trace with more lines than this starts with its details closed.
_INDENT, _GUTTER = 14, 20  # Pixels. The gutter holds the marker of a line that opens.
_REVEALED = "Revealed: this shows what layers removed."
_LEGEND = "A layer's time is its own: the solid part of its bar. The pale part is spent further in."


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
    slow = node.own_seconds > _SLOW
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
    if node.usage.total_tokens:
        yield "spent", _spend(node)


def _spend(spender: Node | Trace) -> str:
    usage, cost = spender.usage, spender.cost
    price = "" if cost is None else f", ${cost:.6f}"
    return f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out{price}"


def _summary(trace: Trace) -> str:
    session = "" if trace.session_id == trace.invocation_id else trace.session_id
    ids = {"user": trace.user_id, "session": session, "run": trace.invocation_id}
    facts = [f"{label} {id}" for label, id in ids.items() if id]
    return " · ".join([*facts, *([_spend(trace)] if trace.usage.total_tokens else [])])


def lines(trace: Trace) -> list[str]:
    """The trace as indented lines. Edits read [-old-]{+new+}."""
    heading = [_REVEALED] if trace.revealed else []
    footing = indented([summary]) if (summary := _summary(trace)) else []
    return [*heading, *_stack_lines(trace.root, is_root=True), *footing]


def _stack_lines(entry: Node, is_root: bool = False) -> list[str]:
    inside = [f"in    {entry.payload}"] if is_root else []
    for folded, nodes in _runs(entry):
        if folded:
            inside.append(f"{len(nodes)} layers: passed")
            continue
        for node in nodes:
            inside += () if _is_loop(node) else _node_lines(node)
            for child in () if node.is_layer else node.children:
                inside += _stack_lines(child)
    return [f"{entry.point} {entry.subject}  {_duration(entry.seconds)}", *indented(inside)]


def _node_lines(node: Node) -> list[str]:
    notes = [f"{label:5} {_diff_text(it)}" for label, it in _notes(node)]
    if earlier := notes[:-_MAX_CHANGES]:
        notes[:-_MAX_CHANGES] = [f"{len(earlier)} earlier changes"]
    return [f"{node.name}: {node.outcome}  {_duration(node.own_seconds)}", *indented(notes)]


def _diff_text(note: Change | str) -> str:
    if isinstance(note, str):
        return note
    return f"{note.where}: " + "".join(
        old if old == new else (old and f"[-{old}-]") + (new and f"{{+{new}+}}")
        for old, new in pieces(note.before, note.after)
    )


def html(trace: Trace) -> Html:
    """The trace as a waterfall."""
    total = trace.root.seconds or 1.0
    is_open = sum(not _is_quiet(node) for node in trace) <= _MAX_OPEN

    def line(nodes: list[Node], depth: int, title: str, outcome: str) -> Html:
        own = _duration(sum(node.own_seconds for node in nodes))
        return _line(depth, title, outcome, _bar(nodes, total), own)

    def layer(node: Node, depth: int) -> Html:
        notes, colour = list(_notes(node)), OUTCOME_COLOURS[node.outcome]
        outcome = span(FAINT, "passed") if colour == "grey" else badge(node.outcome, colour)
        name = span(MONO + ("" if node.is_layer else ";font-style:italic"), node.name)
        head = line([node], depth, name, outcome)
        if not notes:
            return div(f"margin-left:{_GUTTER}px", head)
        return _opening(head, _details(notes, depth, colour), is_open or colour == "red")

    def stack(entry: Node, depth: int) -> Iterator[Html]:
        title = span("", element("b", "", entry.point), " ", entry.subject)
        sides = [("in", entry.payload), ("out", entry.result or entry.failure)]
        details = _details([it for it in sides if it[1]], depth, "grey")
        bar = div("height:3px", _stretch(entry.start, entry.seconds, total, tint("grey", 0.5), 3))
        head = _opening(_line(depth, title, "", bar, _duration(entry.seconds)), details, not depth)
        yield div(f"border-top:1px solid {tint('grey', 0.25)};margin-top:2px", head)
        for folded, nodes in _runs(entry):
            if folded:
                title = span(FAINT, f"{len(nodes)} layers")
                head = line(nodes, depth + 1, title, span(FAINT, "passed"))
                names = ", ".join(f"{n.name} {_duration(n.own_seconds)}" for n in nodes)
                yield _opening(head, _details([("", names)], depth + 1, "grey"))
                continue
            for node in nodes:
                if not _is_loop(node):
                    yield layer(node, depth + 1)
                for child in () if node.is_layer else node.children:
                    yield from stack(child, depth + 1)

    return div(
        "",
        *([div("margin-bottom:4px", badge(_REVEALED, "red"))] if trace.revealed else []),
        *stack(trace.root, 0),
        div(f"{FAINT};{WRAP};font-size:11px;margin-top:4px", _summary(trace)),
        div(f"{FAINT};font-size:11px", _LEGEND),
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


def _bar(nodes: list[Node], total: float) -> Html:
    """The time of calls that are each inside the one before, solid where it is their own."""
    outer, colour = nodes[0], OUTCOME_COLOURS[nodes[0].outcome]
    own = gaps(outer.start, outer.start + outer.seconds, nodes[-1].children)
    visible = [it for it in own if it[1] > total / 400] or [(outer.start, 0)]
    return div(
        "height:8px",
        _stretch(outer.start, outer.seconds, total, tint(colour, 0.2), 8),
        *(_stretch(*it, total, tint(colour, 0.85), 8) for it in visible),
    )


def _stretch(start: float, seconds: float, total: float, colour: str, height: int) -> Html:
    left = min(100 * start / total, 99.5)
    width = max(min(100 * seconds / total, 100 - left), 0.5)
    # It takes up no height, so that the next one is drawn over it.
    ink = f"margin-left:{left:.1f}%;width:{width:.1f}%;height:{height}px;background-color:{colour}"
    return div("height:0", div(ink))


def _opening(head: Html, details: Html, is_open: bool = False) -> Html:
    style = f"list-style-position:outside;margin-left:{_GUTTER}px"
    return fold(head, details, style=style, is_open=is_open)


def _details(
    notes: list[tuple[str, Change | str]] | list[tuple[str, str]], depth: int, colour: str
) -> Html:
    lines = [
        div(
            "display:flex",
            div(f"width:44px;{FAINT}", label),
            div(
                f"flex:1;max-height:120px;overflow:auto;{WRAP}",
                _diff(note) if isinstance(note, Change) else note,
            ),
        )
        for label, note in notes
    ]
    if earlier := lines[:-_MAX_CHANGES]:
        lines[:-_MAX_CHANGES] = [fold(f"{len(earlier)} earlier changes", *earlier, style=FAINT)]
    return div(
        f"{MONO};margin:1px 0 4px {depth * _INDENT + _GUTTER}px;padding:3px 8px;"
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
