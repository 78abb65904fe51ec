"""`python -m dlop`, which is the `dlop` command."""

import sys

from dlop._cli import main

sys.exit(main())
