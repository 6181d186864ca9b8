"""Pre-trains or fine-tunes a causal language model: call `train(TrainConfig(...))` on every rank."""

from twinshard.train.config import TrainConfig

__all__ = ["TrainConfig", "train"]


def train(config: TrainConfig) -> int:
    """Train to the last step, and return 0. After a stop signal, save and return 128 plus its number."""
    from twinshard.train import loop  # transformers is slow to import, and a launcher needs none.

    return loop.train(config)
