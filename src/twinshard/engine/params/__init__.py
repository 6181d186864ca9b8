"""What exists between steps: the shards, the groups that they form, and how a model gets and leaves them.

A weight has three forms, as in FSDP2:
- the *shard* is the local tensor of the DTensor that the optimizer updates: this rank's slice of one dimension;
- the *unsharded* weight is the all-gathered copy that forward and backward compute with, in `param_dtype`;
- the *full* parameter is the ordinary `nn.Parameter` that a module holds inside `twinshard.gathered`.
"""
