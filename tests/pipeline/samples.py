"""Values that use every stored field."""

from pipeline import Media, Message, Opaque, Text, Thought, ToolCall, ToolResult

AWKWARD = "nul \0, lone \ud83d, halves \ud83d\ude00, whole 😀, quotes '\"\\ %s :x\n"
SIGNED = {"gemini": {"signature": "c2lnbmVk"}}
CONVERSATION = (
    Message.user(
        AWKWARD,
        Media("image/png", bytes(range(256)), name="dot.png", provider=SIGNED),
        Media("video/mp4", uri="gs://bucket/film"),
    ),
    Message(
        "model",
        [
            Thought("Hmm.", SIGNED),
            Text("Looking.", SIGNED),
            Opaque({"gemini": {"executable_code": {"code": "1 + 1"}}}),
            ToolCall("look", {AWKWARD: [1, 2.5, None, True, 2**70]}, "c1", provider=SIGNED),
            ToolCall("look", id="c2", malformed=""),
        ],
        provider=SIGNED,
    ),
    Message.tool(
        ToolResult({"type": "text"}, name="look", call_id="c1", final=True, ends_loop=True),
        ToolResult(None, name="look", call_id="c2", is_error=True, provider=SIGNED),
    ),
    Message.model("Déjà vu."),
)
