"""The engine, which runs a sharded model. docs/design.md defines its words and follows a weight through it."""
