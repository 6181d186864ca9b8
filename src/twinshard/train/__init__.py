"""Pre-trains or fine-tunes a causal language model."""
