"""A model that runs in this process, on transformers."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Self

from returns.result import Failure

from pipeline.core.context import Context
from pipeline.core.layer import Outcome
from pipeline.models.base import TIMEOUT, BuiltIn, Pieces, each_once, require
from pipeline.models.chat_format import declaration, framed, to_chat
from pipeline.models.local_markup import message_in, settled, text_in
from pipeline.values.failures import ModelError
from pipeline.values.frozen import as_text
from pipeline.values.payloads import ModelRequest, ModelResponse
from pipeline.values.usage import NO_USAGE, Usage

if TYPE_CHECKING:
    from pipeline.models.local_engine import Engine

_engines: dict[tuple[str, str], "Engine"] = {}
_loading = threading.Lock()
# One generation already uses every core, so calls take turns.
_worker = ThreadPoolExecutor(1, "hookstack-local")
_chat = each_once(to_chat)


class Local(BuiltIn):
    """A chat model from the Hugging Face Hub or a folder. It needs `hookstack[local]`.

    The first call downloads and loads it, with progress bars. A process keeps one copy of each.

    Args:
        name: A model's id or folder. For tools, it must write calls between `<tool_call>` tags.
        device: Where torch runs it, such as "cuda" or "mps".
        timeout: The most seconds that a call may take, not counting the download and loading.
    """

    def __init__(
        self,
        name: str = "ibm-granite/granite-4.0-350m",
        *,
        device: str = "cpu",
        timeout: float | None = TIMEOUT,
    ) -> None:
        super().__init__(name, timeout)
        require("local", "torch", "transformers")
        self._device = device

    def load(self) -> Self:
        """Download and load the model now, blocking, or raise `ModelError`."""
        with _loading:
            if (self.name, self._device) not in _engines:
                try:
                    from pipeline.models.local_engine import Engine

                    _engines[self.name, self._device] = Engine(self.name, self._device)
                except Exception as error:
                    raise ModelError(
                        f"{self.name} could not be loaded ({type(error).__name__}). Check the "
                        "name and, for its first use, the network. See this failure's `cause`.",
                        cause=error,
                    ) from error
        return self

    async def __call__(self, ctx: Context, request: ModelRequest) -> Outcome[ModelResponse]:
        if (self.name, self._device) not in _engines:
            try:
                await asyncio.to_thread(self.load)
            except ModelError as failure:
                return Failure(failure)
        return await super().__call__(ctx, request)

    async def _answer(self, request: ModelRequest, streamed: bool) -> Pieces:
        if request.provider_tools:
            raise ModelError("A local model has no provider to run `provider_tools`.")
        loop, abandoned = asyncio.get_running_loop(), threading.Event()
        # Generation runs ahead of a slow reader, who would otherwise hold up every other call.
        progress = asyncio.Queue[tuple[str, Usage] | None]()

        def go_on(written: str, usage: Usage) -> bool:
            if not abandoned.is_set():
                loop.call_soon_threadsafe(progress.put_nowait, (written, usage))
            return not abandoned.is_set()

        chat = framed(_instructions(request), _chat(request.messages))
        tools = [declaration(tool) for tool in request.tools]
        generate = _engines[self.name, self._device].generate
        job = loop.run_in_executor(_worker, generate, chat, tools, request.settings, go_on)
        job.add_done_callback(lambda _: progress.put_nowait(None))
        written, usage, sent = "", NO_USAGE, 0
        try:
            while step := await progress.get():
                written, usage = step
                yield usage
                if streamed and (new := text_in(settled(written))[sent:]):
                    sent += len(new)
                    yield new
            finish = await job
        finally:
            abandoned.set()
            job.cancel()
        message = message_in(settled(written) if finish == "length" else written)
        yield self._response(message, usage, finish)

    def _explain(self, error: Exception) -> ModelError:
        message = f"{self.name} raised {type(error).__name__}. See this failure's `cause`."
        return ModelError(message, cause=error)


def _instructions(request: ModelRequest) -> str:
    if request.output_schema is None:
        return request.instructions
    return (
        f"{request.instructions}\n\nGive your final answer as JSON alone, with no code fence. It "
        f"must fit this schema:\n{as_text(request.output_schema)}"
    ).lstrip()
