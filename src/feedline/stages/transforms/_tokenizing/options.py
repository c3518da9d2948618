"""The options of `tokenize`."""

from __future__ import annotations

from typing import Annotated, Literal, Self

import pydantic

from feedline.contract import Count, Transform

_FOR_CHAT = ("chat_template", "tools", "system", "roles", "template_args")
_FOR_LABELS = ("train_on", "no_labels")
_TAKEN = {"messages", "tools", "add_generation_prompt"}

Name = Annotated[str, pydantic.Field(min_length=1)]


class TokenizeOptions(Transform.Config):
    tokenizer: str = pydantic.Field(
        min_length=1, description="A tokenizer.json, a folder with one, or a name on the hub."
    )
    revision: str | None = pydantic.Field(None, description="The branch, tag or commit on the hub.")
    field: str | None = pydantic.Field(
        None, description="The field to replace. Default: text, or messages with chat."
    )
    to: str = pydantic.Field("input_ids", min_length=1, description="The name of the ids.")
    prefix: str | None = pydantic.Field(
        None,
        min_length=1,
        description="Put before the results' names: chosen gives chosen_input_ids.",
    )
    chat: bool | None = pydantic.Field(
        None, description="Whether to use the chat template. Default: if the field holds messages."
    )
    chat_template: str | None = pydantic.Field(
        None, description="A Jinja template, or its file, in place of the tokenizer's own."
    )
    add_special_tokens: bool | None = pydantic.Field(
        None,
        description="Let the tokenizer add its first and last tokens. Default: for plain "
        "text, but not after a chat template.",
    )
    max_length: Count | None = pydantic.Field(
        None, description="Cut each sample to this many tokens, keeping its special ones."
    )
    prompt: Name | Annotated[list[Name], pydantic.Field(min_length=1)] | None = pydantic.Field(
        None,
        description="The field that goes before `field`, with no labels. The texts of several "
        "fields are joined by blank lines.",
    )
    system: Name | None = pydantic.Field(None, description="The field with the system message.")
    tools: Name | None = pydantic.Field(None, description="The field with the tools' schemas.")
    roles: dict[str, Name] = pydantic.Field(
        {}, description="The template's role for a role in the data, such as {bot: assistant}."
    )
    train_on: Literal["assistant", "last", "all"] = pydantic.Field(
        "assistant",
        description="What has labels: the assistant's messages, its last one, or every token.",
    )
    template_args: dict[str, pydantic.JsonValue] = pydantic.Field(
        {}, description="More variables for the template, such as {enable_thinking: false}."
    )
    no_labels: Literal["warn", "bad"] = pydantic.Field(
        "warn", description="Whether a sample with no labels gives a warning, or is a bad sample."
    )
    engine: Literal["tokenizers", "gigatoken"] = pydantic.Field(
        "tokenizers", description="The library that tokenizes plain text. The ids are the same."
    )

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.chat is False and (option := self._needing_chat()):
            raise ValueError(f"{option} would do nothing with chat: false")
        if taken := _TAKEN & self.template_args.keys():
            raise ValueError(f'template_args cannot set "{min(taken)}", which the stage fills in')
        if self.field in self.beside:
            raise ValueError(f'"{self.field}" is the field, so no other option may name it')
        return self

    @property
    def prompts(self) -> list[str]:
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt or []

    @property
    def beside(self) -> list[str]:
        """The fields that are read and stay in the sample."""
        return [name for name in (*self.prompts, self.system, self.tools) if name]

    @property
    def says_chat(self) -> bool | None:
        """Whether the chat template is used; None where the options leave that to the data."""
        return True if self._needing_chat() else self.chat

    def _needing_chat(self) -> str | None:
        fields = type(self).model_fields
        for name in _FOR_CHAT if self.prompt else _FOR_CHAT + _FOR_LABELS:
            if (value := getattr(self, name)) and value != fields[name].default:
                return name
        return None
