"""The entry point of `python -m pestzoo`."""

import sys

from pestzoo.cli import main

sys.exit(main())
