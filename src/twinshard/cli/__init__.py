"""The `twinshard` command line."""
