"""Step time and peak memory of a small Llama with a large vocabulary, with its own loss and with the chunked one.

python benchmarks/chunked_loss.py
"""

import multiprocessing
import resource
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from twinshard.hf.loss import chunked_loss

VOCAB_SIZE, HIDDEN_SIZE, NUM_TOKENS = 49152, 576, 2048


def measure(chunked: bool) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    shape = LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=HIDDEN_SIZE,
        intermediate_size=1536,
        num_hidden_layers=1,
        num_attention_heads=9,
        tie_word_embeddings=True,
    )
    model = LlamaForCausalLM(shape).to(device)
    if chunked:
        chunked_loss(model)
    ids, times = torch.randint(VOCAB_SIZE, (1, NUM_TOKENS), device=device), []
    for _ in range(3):
        start = time.perf_counter()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        value = loss.item()  # waits for a GPU
        times.append(time.perf_counter() - start)
        model.zero_grad()
    rss_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak_mib = (torch.cuda.max_memory_allocated() if device == "cuda" else rss_bytes) / 2**20
    print(
        f"{'chunked' if chunked else 'stock':8} {device} {min(times):.2f} s, peak {peak_mib:.0f} MiB, loss {value:.5f}"
    )


if __name__ == "__main__":
    for chunked in (False, True):  # a process each, because the peak never falls
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(chunked,))
        process.start()
        process.join()
