"""Turn records into token ids, and mark the tokens that the loss counts."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from twinshard.data.records import Chat, Text, check_characters
from twinshard.errors import TwinshardError

# For base models, which have no template: plain text, and the tokenizer's own end token after each reply.
PLAIN_CHAT_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ '### ' + message.role + '\\n' + message.content + (eos_token if message.role == 'assistant' else '') + '\\n' }}"
    "{% if message.tool_calls %}{{ raise_exception('tool calls need a --chat-template') }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}{{ '### assistant\\n' }}{% endif %}"
)
BYTES = "bytes"
_BATCH_CHARS = 1 << 20
_MAX_CHAT_CHARS = 1 << 21  # A chat is tokenised whole, at over 100 bytes for each character.


@dataclass
class Tokens:
    """The token ids of one chat, one document, or one piece of a long document."""

    ids: np.ndarray
    is_first: bool = True  # It is false for the later pieces of a long document.
    is_reply: np.ndarray | None = None  # In a chat, this marks the tokens that the loss counts.


def byte_tokenizer() -> Any:
    """A transformers tokenizer whose ids 0 to 255 are UTF-8 bytes, and 256 ends a document."""
    # ByteLevel names a visible byte by itself, and the others, in order, by characters from 256 up.
    visible = {character for character in pre_tokenizers.ByteLevel.alphabet() if ord(character) < 256}
    stand_ins = iter(sorted(set(pre_tokenizers.ByteLevel.alphabet()) - visible))
    vocabulary = {chr(byte) if chr(byte) in visible else next(stand_ins): byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", name_or_path=BYTES)


def tokenise(records: Iterable[Text | Chat], tokenizer: Any) -> Iterator[Tokens]:
    """The tokens of each record, in order."""
    batch: list[Text] = []
    num_chars = 0
    for record in records:
        if isinstance(record, Text):
            batch.append(record)
            num_chars += len(record.text) + 64  # A short record costs memory too.
        if batch and (num_chars > _BATCH_CHARS or isinstance(record, Chat)):
            yield from _tokenise_texts(batch, tokenizer)
            batch, num_chars = [], 0
        if isinstance(record, Chat):
            yield _tokenise_chat(record, tokenizer)
    if batch:
        yield from _tokenise_texts(batch, tokenizer)


def _encode(texts: list[str], tokenizer: Any) -> list[Any]:
    if tokenizer.name_or_path == BYTES and not any(tokenizer.eos_token in text for text in texts):
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]  # These are the same ids, far sooner.
    return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


def _tokenise_texts(batch: list[Text], tokenizer: Any) -> Iterator[Tokens]:
    opening = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    for piece, ids in zip(batch, _encode([piece.before + piece.text for piece in batch], tokenizer), strict=True):
        if piece.before:
            # Some tokenizers mark the start of a text. With the words before it, a later piece gets no such mark.
            (context,) = _encode([piece.before], tokenizer)
            joins = np.array_equal(ids[: len(context)], context)
            ids = ids[len(context) :] if joins else _encode([piece.text], tokenizer)[0]
        parts = [[] if piece.before else opening, ids, [tokenizer.eos_token_id] if piece.is_last else []]
        yield Tokens(np.concatenate([np.asarray(part, np.uint32) for part in parts]), is_first=not piece.before)


def _tokenise_chat(chat: Chat, tokenizer: Any) -> Tokens:
    template = tokenizer.get_chat_template(tools=chat.tools) if tokenizer.chat_template else PLAIN_CHAT_TEMPLATE

    def render(messages: list[dict[str, Any]], tokenize: bool = False, **options: Any) -> Any:
        try:
            return tokenizer.apply_chat_template(
                messages, tools=chat.tools, chat_template=template, tokenize=tokenize, **options
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise TwinshardError(f"{chat.place}: the chat template refuses this chat: {error}") from None

    whole = render(chat.messages)
    if not 0 < len(whole) <= _MAX_CHAT_CHARS:
        raise TwinshardError(
            f"{chat.place}: the template makes {len(whole):,} characters of this chat, and the limit is "
            f"1 to {_MAX_CHAT_CHARS:,}. Split the chat, or remove it."
        )
    check_characters(whole, chat.place)
    options = {"return_offsets_mapping": True, "verbose": False}
    if re.search(r"\{%-?\s*generation\s*-?%\}", template):  # The template marks its replies itself.
        encoded = render(chat.messages, True, return_assistant_tokens_mask=True, tokenizer_kwargs=options)
        starts = np.array(encoded["offset_mapping"])[:, 0]
        # transformers 5.17 marks only the first token of a last character that takes several.
        is_reply = np.isin(starts, starts[np.array(encoded["assistant_masks"], bool)])
    else:
        encoded = tokenizer(whole, add_special_tokens=False, **options)
        starts, ends = np.array(encoded["offset_mapping"]).T
        is_reply = np.zeros(len(starts), bool)
        for start, end in _reply_spans(chat, whole, render):
            is_reply |= (starts < end) & ((ends > start) | (starts >= start))
    return Tokens(np.array(encoded["input_ids"], np.uint32), is_reply=is_reply)


def _reply_spans(chat: Chat, whole: str, render: Any) -> Iterator[tuple[int, int]]:
    """Where each reply lies in the rendered chat: from the generation prompt through the end of its turn."""
    for index, message in enumerate(chat.messages):
        if message["role"] != "assistant" or index == 0:  # A greeting that opens a chat replies to nothing.
            continue
        prompt, through = render(chat.messages[:index], add_generation_prompt=True), render(chat.messages[: index + 1])
        end = len(through.rstrip())
        if not whole.startswith(through.rstrip()):
            # The template gives a chat's last reply a form of its own. What follows an earlier one ends the turn.
            turns = [{"role": role, "content": f"[{role}]"} for role in ("user", "assistant", "user")]
            closer = re.search(r"\[assistant\]\s*(<[^<>]+>)", render(turns))
            found = whole.find(closer[1], len(prompt)) if closer else -1
            end = found + len(closer[1]) if closer and found >= 0 else 0
        if not whole.startswith(prompt) or end < len(prompt):
            raise TwinshardError(
                f"{chat.place}: cannot tell where the chat template puts message {index + 1}. Pass a "
                "--chat-template that wraps each reply in {% generation %} and {% endgeneration %}."
            )
        yield len(prompt), end
