"""A transfer is a list of steps. `routes.py` writes the list, the transport executes it, and the simulator prices it.

A segment is a contiguous matrix with one row for each member of a link. The stage is scratch memory in which the
chunks of small parameters are packed side by side, so that they travel as one segment.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

# Who takes part in a collective: all ranks that share one copy of the model, those of them on this host, those with
# this rank's position on their hosts, or those that hold the same shard in other replicas (HSDP).
LinkName = Literal["all", "within host", "between hosts", "replicas"]

# An all-to-all here is a reduce-scatter whose rows go straight to their owner, who sums them in a wider dtype.
Collective = Literal["all-gather", "reduce-scatter", "all-to-all", "all-reduce"]

# "cast":       from the shards into this rank's rows of the segments, in the dtype that travels.
# "pack":       from separate tensors into one message. "unpack" is the reverse, and also decodes fp8.
# "copy":       from `source` to `target`, whose dtype may differ.
# "divide":     from a sum over the replicas to their mean.
# "accumulate": from the total into the gradient shards that exist already, or into host memory.
LocalWork = Literal["cast", "pack", "unpack", "copy", "divide", "accumulate"]

# "segments":  the slot of each large parameter, and the stage. Within a host, a slot has a segment for each host.
# "slice":     this rank's share within its host, with a row of chunks for each host. "slice columns" has the chunks of
#              each message, and "own columns" their places in the segments.
# "partial":   the same share of one host's sums. "narrowed" has them in a narrower dtype.
# "sums":      where in it the sum of each segment belongs. That of the stage lands in "pack sums" if it has to be
#              spread out over "pack columns".
# "inbox":     where rows wait to be summed.
# "total":     this rank's shard of the sum, or the message of an all-reduce.
Place = Literal[
    "segments", "slice", "slice columns", "own columns", "partial", "narrowed", "sums", "pack sums", "pack columns",
    "inbox", "total"
]  # fmt: skip


class Step(NamedTuple):
    """One collective on a link, or one piece of work within this rank's memory."""

    op: Collective | LocalWork
    link: LinkName | None = None
    source: Place = "segments"
    target: Place = "segments"  # An all-gather and an all-reduce work in place here.
    row_bytes: tuple[int, ...] = ()  # One for each segment, and so for each operation. An all-reduce has one row.
    moved_bytes: int = 0  # What local kernels read and write.
    scratch: Mapping[str, int] = {}  # The bytes of each named piece of scratch memory that it uses.


class Transfer(NamedTuple):
    """The steps of one all-gather, reduce-scatter or all-reduce, and the sums over them."""

    steps: tuple[Step, ...]
    scratch: Mapping[str, int]
    sent_bytes: int  # By one rank.
    inter_host_bytes: int  # The part of those that is on links which leave the host.
