"""The errors that twinshard raises on purpose. Each message names the cause and the remedy."""


class TwinshardError(RuntimeError):
    """The base of every error that twinshard raises on purpose."""


class RankMismatchError(TwinshardError):
    """The ranks no longer run the same program, or one of them has died."""


class BudgetError(TwinshardError):
    """No plan fits the memory budget."""


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot drive the terminal."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)
