"""The history goes round the SDK's conversion, so these hold it to what the SDK would send."""

import json

import pytest
from google import genai
from google.genai import types
from google.oauth2.credentials import Credentials

from pipeline import Message, ModelRequest
from pipeline.formats import gemini
from pipeline.formats.gemini import from_content
from pipeline.models import Gemini
from pipeline.testing import context
from tests.helpers import runner_for
from tests.loopback import Loopback, Reply
from tests.pipeline.models.wire import KEY, Google, streaming_to
from tests.pipeline.samples import AWKWARD

BYTES = bytes(range(256))
OTHERWISE = {
    *("text", "thought", "thought_signature", "function_call", "function_response"),
    *("inline_data", "file_data", "media_processing", "part_metadata"),  # Vertex lacks the last.
    *("video_metadata", "media_resolution"),  # Alone they are no part.
}
PARTS = [
    {"function_call": {"name": "f", "id": "1", "args": {"a_b": None}}, "thought_signature": BYTES},
    {"function_call": {"name": "f"}},
    {
        "function_response": {
            "name": "f",
            "response": {"a_b": [2**70, 1e-9]},
            "scheduling": "SILENT",
        }
    },
    {"text": AWKWARD},
    {"text": "hm", "thought": True, "thought_signature": BYTES},
    {"inline_data": {"mime_type": "image/png", "data": BYTES, "display_name": "a"}},
    {"file_data": {"file_uri": "gs://a/b"}, "video_metadata": {"start_offset": "1s"}},
    {"file_data": {"file_uri": "gs://a/b"}, "media_processing": next(iter(types.MediaProcessing))},
    {"executable_code": {"code": "1", "language": "PYTHON"}},
    {"code_execution_result": {"outcome": "OUTCOME_OK", "output": "1"}},
    # Every other kind of part, so that one which the SDK comes to treat specially is noticed.
    *({name: {}} for name in types.Part.model_fields if name not in OTHERWISE),
]
CONTENTS = [
    types.Content(parts=[{"text": "No role."}]),
    types.Content(role="model", parts=PARTS),
    types.Content(role="user", parts=PARTS),
]
PLACES = {
    "api": {"api_key": KEY, "vertexai": False},
    "vertex": {"vertexai": True, "project": "p", "location": "l", "credentials": Credentials("a")},
}


async def ignore(chunk):
    pass


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "options", [None, {"headers": {"a": "b"}}, {"extra_body": {"labels": {"of": "the call"}}}]
)
async def test_the_request_is_the_sdks_own(place, streamed, options, caplog):
    contents = [it.model_copy(deep=True) for it in CONTENTS]
    settings = {"temperature": 0.5, "http_options": options}
    request = ModelRequest([*map(from_content, contents)], settings=settings)
    config = {**settings, "automatic_function_calling": {"disable": True}}
    answer = Google.says("ok")
    with Loopback(Reply(events=[answer]) if streamed else Reply(answer)) as server:
        own = {"base_url": server.url, "extra_body": {"labels": {"of": "the client"}}}
        client = genai.Client(**PLACES[place], http_options=own)
        async with client.aio as sdk:
            call = {"model": "m", "contents": contents, "config": config}
            if streamed:
                assert [it async for it in await sdk.models.generate_content_stream(**call)]
            else:
                await sdk.models.generate_content(**call)
            ctx = streaming_to(ignore) if streamed else context()
            (await Gemini("m", client=client)(ctx, request)).unwrap()
    theirs, ours = [(it.path, dict(it.headers), json.dumps(it.body)) for it in server.requests]
    assert ours == theirs and "labels" in ours[2]
    assert not caplog.records


async def test_a_turn_converts_only_its_own_messages(monkeypatch):
    converted, convert = [], gemini.to_content
    with Loopback(Reply(Google.says("ok"))) as server:
        runner = runner_for(Google.model(server))
        await runner.run("one", history=[Message.user("old"), Message.model("old")])
        monkeypatch.setattr(
            gemini, "to_content", lambda it: converted.append(it.text) or convert(it)
        )
        await runner.run("two")
    assert [*filter(None, converted)] == ["ok", "two"]
    sent = [content["parts"][0]["text"] for content in server.requests[1].body["contents"]]
    assert sent == ["old", "old", "one", "ok", "two"]
