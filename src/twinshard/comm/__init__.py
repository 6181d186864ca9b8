"""Streams and collectives. No other part of twinshard touches either."""
