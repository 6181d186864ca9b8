"""The shapes of well-known models, as keyword arguments of `transformers.LlamaConfig`."""

from typing import Any


def llama(
    *, layers: int, hidden: int, intermediate: int, heads: int, key_value_heads: int, vocab: int
) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": key_value_heads,
        "vocab_size": vocab,
        "tie_word_embeddings": False,
    }


SHAPES: dict[str, dict[str, Any]] = {
    "llama2-7b": llama(layers=32, hidden=4096, intermediate=11008, heads=32, key_value_heads=32, vocab=32000),
    "llama2-13b": llama(layers=40, hidden=5120, intermediate=13824, heads=40, key_value_heads=40, vocab=32000),
    "llama2-34b": llama(layers=48, hidden=8192, intermediate=22016, heads=64, key_value_heads=8, vocab=32000),
    "llama2-70b": llama(layers=80, hidden=8192, intermediate=28672, heads=64, key_value_heads=8, vocab=32000),
    "llama3-8b": llama(layers=32, hidden=4096, intermediate=14336, heads=32, key_value_heads=8, vocab=128256),
    "llama3-70b": llama(layers=80, hidden=8192, intermediate=28672, heads=64, key_value_heads=8, vocab=128256),
    "llama3-405b": llama(layers=126, hidden=16384, intermediate=53248, heads=128, key_value_heads=8, vocab=128256),
}
