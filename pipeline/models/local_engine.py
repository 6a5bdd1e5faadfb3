"""All that touches torch and transformers. Everything here blocks, importing it included."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from pipeline.formats.history import Json, well_formed
from pipeline.formats.settings import own_settings
from pipeline.values.failures import ModelError
from pipeline.values.frozen import map_strings
from pipeline.values.usage import Usage

MAX_NEW_TOKENS = 1024
_SETTINGS = GenerationConfig().to_dict().keys()


class Engine:
    """One model's weights and tokenizer. The first use of a name downloads them."""

    def __init__(self, name: str, device: str) -> None:
        self._name = name
        self._tokenizer = AutoTokenizer.from_pretrained(name)
        # Most CPUs have no fast arithmetic for the 16-bit types that weights are published in.
        dtype = torch.float32 if device == "cpu" else "auto"
        self._model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
        controls = [re.escape(it) for it in self._tokenizer.get_added_vocab() if it[0] in "<["]
        self._controls = re.compile("|".join(controls) or "(?!)")

    def generate(
        self,
        chat: list[Json],
        tools: list[Json],
        settings: Mapping[str, Any],
        go_on: Callable[[str, Usage], bool],
    ) -> str:
        """Show `go_on` all that is written after each token. Gives the finish reason."""
        prompt = self._prompt(chat, tools)
        start = prompt["input_ids"].shape[1]
        window = getattr(self._model.config, "max_position_embeddings", start + MAX_NEW_TOKENS)
        if start >= window:
            raise ModelError(
                f"The request has {start:,} tokens, and {self._name} reads {window:,}. Shorten it."
            )
        options = own_settings(settings, _SETTINGS, "max_new_tokens")
        limit = min(options.pop("max_new_tokens", None) or MAX_NEW_TOKENS, window - start)
        if "temperature" in options:  # Without do_sample it is ignored, and 0 is refused with it.
            options.setdefault("do_sample", bool(options["temperature"]))
            options["temperature"] = options["temperature"] or None

        def stop(tokens: Any, *_: object, **__: object) -> bool:
            new = tokens[0, start:]
            text = self._tokenizer.decode(
                new, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            return not go_on(text, Usage(start, len(new)))

        tokens = self._model.generate(
            **prompt,
            **options,
            max_new_tokens=limit,
            stopping_criteria=[stop],
            tokenizer=self._tokenizer,
        )[0, start:]
        ended = tokens[-1].item() == self._tokenizer.eos_token_id
        return "length" if len(tokens) == limit and not ended else "stop"

    def _prompt(self, chat: list[Json], tools: list[Json]) -> Any:
        text = self._tokenizer.apply_chat_template(
            map_strings(chat, self._defused),
            tools=tools or None,
            add_generation_prompt=True,
            tokenize=False,
        )
        if tools and "<tool_call>" not in text:
            raise ModelError(
                f"The chat template of {self._name} has no <tool_call> tags, so it cannot be given "
                "tools. Use a model that has them, such as the default one."
            )
        tokens = self._tokenizer(well_formed(text), add_special_tokens=False, return_tensors="pt")
        return tokens.to(self._model.device)

    def _defused(self, text: str) -> str:
        """Text that spells no control token, so that nobody can forge a turn by typing one."""
        return self._controls.sub(lambda it: f"{it[0][0]}\u200b{it[0][1:]}", text)
