"""`python -m twinshard`, and `torchrun -m twinshard`."""

import sys

from twinshard.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
