"""Reads text and chats, and packs their tokens into rows.

`find_sources` expands what the user named, `prepare` writes its rows to a folder, `Corpus` reads batches from that
folder, and `RowOrder` says which rows a step takes.
"""

from twinshard.data.corpus import Corpus, DataConfig, RowOrder, prepare
from twinshard.data.records import find_sources

__all__ = ["Corpus", "DataConfig", "RowOrder", "find_sources", "prepare"]
