"""What happens in a forward or backward pass. Read it in this order:

- `hooks` intercepts each module's call, and has `build` make the `Engine` behind it.
- `forward` unshards the module's parameter groups through `weights`, runs it, and reshards them.
- `lockstep` keeps the order of the collectives the same on ranks that run different blocks.
- `executor` issues the all-gathers that `plan/schedule.py` asks for, into the memory of `buffers`.
- `unsharded` ties those weights to autograd, and `saved` lets backward find them again.
- `backward` is one backward pass. Its `reduction` reduce-scatters gradients into `grad_shards`, which become `.grad`.

`engine` holds the parts that the passes share. `linear` computes large gradients straight in the reduce buffer,
`checks` compares a kept copy with its shard before it is reused, and `casts` is mixed precision for activations.
"""
