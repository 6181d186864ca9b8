"""Time and peak memory of tokenising and packing a corpus, made of the standard library's source files.

python benchmarks/train_data.py --megabytes 10 1000
python benchmarks/train_data.py --megabytes 10 100 --tokenizer HuggingFaceTB/SmolLM2-135M
"""

import argparse
import itertools
import resource
import sysconfig
import tempfile
import time
from pathlib import Path

from transformers import AutoTokenizer

from twinshard.data import Corpus, DataConfig, prepare
from twinshard.data.tokens import BYTES, byte_tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[10, 1000])
    parser.add_argument("--tokenizer", default=BYTES)
    args = parser.parse_args()
    tokenizer = byte_tokenizer() if args.tokenizer == BYTES else AutoTokenizer.from_pretrained(args.tokenizer)
    for megabytes in sorted(args.megabytes):  # the peak never falls, so the smallest goes first
        with tempfile.TemporaryDirectory() as folder:
            sources = itertools.cycle(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
            with (text := Path(folder, "corpus.txt")).open("wb") as file:
                while file.tell() < megabytes * 10**6:
                    file.write(next(sources).read_bytes())
            start = time.perf_counter()
            corpus = Corpus(prepare([str(text)], tokenizer, DataConfig(seq_len=2048, cache=Path(folder))))
            seconds, peak_mib = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(
                f"{megabytes} MB: {corpus.facts['num_tokens']:,} tokens, {seconds:.1f} s, peak RSS {peak_mib:.0f} MiB"
            )


if __name__ == "__main__":
    main()
