"""`python -m lumora`."""

import sys

from lumora.cli import main

sys.exit(main())
