"""Measuring a model, and keeping it within a memory budget. The engine knows this only as an `Observer`."""
