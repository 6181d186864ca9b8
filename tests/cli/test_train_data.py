"""From files as users save them to packed rows."""

import gzip
import json
import tracemalloc

import pytest
import torch
from tokenizers import Tokenizer, models, normalizers, trainers
from transformers import PreTrainedTokenizerFast

from twinshard import TwinshardError
from twinshard.data import Corpus, DataConfig, RowOrder, prepare, records
from twinshard.data.tokens import byte_tokenizer

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "Again"},
    {"role": "assistant", "content": "oui, café"},
]
TURNS = (
    "{%% for m in messages %%}<{{ m.role }}>%s\n{%% endfor %%}{%% if add_generation_prompt %%}<assistant>{%% endif %%}"
)


def pack(folder, files, seq_len=16, tokenizer=None, names=None):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    sources = records.find_sources(names or [str(folder)], skip=[folder / "cache"])
    return Corpus(prepare(sources, tokenizer or byte_tokenizer(), DataConfig(seq_len=seq_len, cache=folder / "cache")))


def targets(corpus):
    labels = corpus.batch(range(len(corpus)))["labels"]
    assert (labels[:, 0] == -100).all()
    return labels[labels != -100].tolist()


def lines(*objects):
    return "".join(json.dumps(item, ensure_ascii=False) + "\n" for item in objects)


def test_byte_tokens_are_utf8():
    text = "".join(map(chr, range(300))) + " 世界 🙂"
    ids = byte_tokenizer()(text)["input_ids"]
    assert ids == list(text.encode())
    assert byte_tokenizer().decode(ids) == text


@pytest.mark.parametrize("seq_len", [2, 5, 7, 64])
def test_every_token_but_a_documents_first_is_predicted_once(tmp_path, seq_len):
    corpus = pack(tmp_path, {"b.txt": "second file", "a.jsonl": lines({"text": "héllo"}, {"text": "x"})}, seq_len)
    assert targets(corpus) == [*"éllo".encode(), 256, 256, *b"econd file", 256]


def test_positions_start_again_with_each_document(tmp_path):
    corpus = pack(tmp_path, {"a.jsonl": lines({"text": "ab"}, {"text": "cdefgh"})}, seq_len=6)
    assert corpus.batch([0, 1])["position_ids"].tolist() == [[0, 1, 2, 0, 1, 2], [0, 1, 2, 3, 4, 5]]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.txt", "\ufeffone\r\ntwo\r\n"),
        ("sub/a.txt.gz", gzip.compress(b"one\ntwo\n")),
        ("A.JSONL", '\ufeff\r\n{"id": 3, "text": "one\\ntwo\\n"}\r\n  \r\n{"text": ""}'),
    ],
)
def test_ways_of_saving_give_the_same_tokens(tmp_path, name, content):
    assert targets(pack(tmp_path, {name: content, ".DS_Store": b"\0\1"})) == [*b"ne\ntwo\n", 256]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", '{"text": "ok"}\n\n{"text": "cut', r"a\.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"body": "x"}', r"line 1: expected 'text' or 'messages', found \['body'\]"),
        ("a.jsonl", '{"text": 5}', "line 1: 'text' should be a string"),
        ("a.json", '[{"text": "x"}]', "line 1: expected a JSON object"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .* half of a character"),
        ("a.jsonl", lines({"messages": CHAT}, {"messages": CHAT[:2]}), "line 2: no message has the role 'assistant'"),
        ("a.jsonl", lines({"messages": [{"role": "gpt", "content": "x"}]}), "message 1 has the role 'gpt'"),
        ("a.txt", b"fine\n" * 20_000 + b"caf\xe9\n", r"a\.txt, line 20001: this is not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("a.txt.gz", gzip.compress(b"some text")[:-9], r"cannot read .*a\.txt\.gz"),
        ("a.csv", "text\nx\n", "is a table"),
        ("a.txt", " \n", "no text to train on"),
        ("a.jsonl", '{"text": "ok"}\n{"text": ' + "[" * 10**5, "line 2: .*nested more than 64 levels deep, column 73"),
        ("a.jsonl", lines({"messages": CHAT * 401}), "line 1: the limit for a chat is 2,000 messages"),
        ("a.jsonl", lines({"messages": [CHAT[2] | {"content": "y" * 2**21}]}), "line 1: .* limit is 1 to 2,097,152"),
    ],
    ids=range(15),
)
def test_bad_data_is_named_and_leaves_no_cache(tmp_path, name, content, message):
    with pytest.raises(TwinshardError, match=message):
        pack(tmp_path, {name: content})
    assert not list((tmp_path / "cache").iterdir())


def test_a_line_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_MAX_LINE_CHARS", 1000)
    (tmp_path / "a.jsonl").write_text(lines({"text": "ok"}, {"text": "x" * 10**7}))
    tracemalloc.start()
    with pytest.raises(TwinshardError, match=r"a\.jsonl, line 2: the limit for a line is 1,000 characters"):
        list(records.read([str(tmp_path / "a.jsonl")], "text"))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10**6


def test_brackets_in_a_string_are_not_nesting(tmp_path):
    text = '\\"[{' * 99
    assert targets(pack(tmp_path, {"a.jsonl": lines({"text": text})})) == [*text.encode()[1:], 256]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_long_file_gets_the_tokens_of_the_whole(tmp_path, monkeypatch, name):
    text = "".join(f"word{n * n % 17} {'and  ' * (n % 3)}{chr(10) * (n % 5 == 0)}" for n in range(400))
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])  # as Llama 2
    backend.train_from_iterator(text.split(" "), trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    monkeypatch.setattr(records, "_PIECE_CHARS", 101)
    monkeypatch.setattr(records, "_MAX_WHOLE_CHARS", 101)
    files = {name: text if name == "a.txt" else lines({"text": text})}
    assert targets(pack(tmp_path, files, tokenizer=tokenizer)) == [*tokenizer(text)["input_ids"][1:], 0]
    assert len(list(records.read([str(tmp_path / name)], "text"))) > 20


@pytest.mark.parametrize(
    "template, learnt",
    [
        (None, "yes<|end|>oui, café<|end|>"),
        (TURNS % "{{ m.content }}<|end|>", "yes<|end|>oui, café<|end|>"),
        (
            TURNS % "{{ '~' if loop.last and m.role == 'assistant' }}{{ m.content }}<|end|>",
            "yes<|end|>~oui, café<|end|>",
        ),
        (
            TURNS % "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}{% endif %}.",
            "yesoui, café",
        ),
    ],
)
@pytest.mark.parametrize("seq_len", [9, 200])
def test_a_chat_is_learnt_on_its_replies_only(tmp_path, template, learnt, seq_len):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    corpus = pack(tmp_path, {"a.jsonl": lines({"messages": CHAT})}, seq_len, tokenizer)
    assert tokenizer.decode(targets(corpus)) == learnt


def test_chats_stay_whole_and_fill_their_rows(tmp_path):
    chats = [[CHAT[1], {"role": "assistant", "content": "y" * (n * 37 % 90)}] for n in range(300)]
    corpus = pack(tmp_path, {"a.jsonl": lines(*({"messages": chat} for chat in chats))}, seq_len=256)
    ids = corpus.batch(range(len(corpus)))["input_ids"]
    texts = [byte_tokenizer().decode(row).rstrip("\0") for row in ids]
    assert all(text.startswith("### user") and text.endswith("<|end|>\n") for text in texts)
    assert len(targets(corpus)) == sum(len(chat[1]["content"]) + 1 for chat in chats)
    assert (ids != 0).float().mean() > 0.9


def test_data_is_tokenised_once_until_it_changes(tmp_path, monkeypatch):
    first = pack(tmp_path, {"a.txt": "one"})
    with monkeypatch.context() as patch:
        patch.delattr(records, "read")
        assert pack(tmp_path, {}).facts == first.facts
    assert targets(pack(tmp_path, {"a.txt": "two"})) == [*b"wo", 256]


def test_memory_does_not_grow_with_the_corpus(tmp_path):
    peaks = []
    for num_megabytes in (3, 12):
        (tmp_path / "a.txt").write_text("ten bytes " * (100_000 * num_megabytes))
        tracemalloc.start()
        pack(tmp_path, {}, seq_len=512)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_a_hugging_face_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    files = {"set/train.csv": 'text,id\n"a, b",1\ncd,2\n', "set/test.csv": "text,id\nxyz,1\n"}
    assert targets(pack(tmp_path, files, names=[f"hf:{tmp_path}/set"])) == [*b", b", 256, *b"d", 256]
    assert targets(pack(tmp_path, {}, names=[f"hf:{tmp_path}/set::test"])) == [*b"yz", 256]


@pytest.mark.parametrize("num_rows, num_held_out", [(1, 0), (2, 1), (64, 0), (333, 7)])
def test_each_epoch_has_every_training_row_once(num_rows, num_held_out):
    order = RowOrder(num_rows, num_held_out=num_held_out, seed=1)
    size = num_rows - num_held_out
    epochs = torch.tensor([order[position] for position in range(2 * size)]).view(2, size).tolist()
    for epoch in epochs:
        assert sorted(epoch + order.held_out) == list(range(num_rows))
    assert size == 1 or epochs[0] not in (epochs[1], sorted(epochs[0]))
