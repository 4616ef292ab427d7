"""`python -m truetune`."""

import sys

from truetune.cli import main

if __name__ == "__main__":
    sys.exit(main())
