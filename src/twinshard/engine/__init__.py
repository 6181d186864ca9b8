"""The engine, which runs a sharded model. docs/how-it-works.md follows one weight through it.

`params` has what exists between steps, and `runtime` what happens in a forward or backward pass.
"""
