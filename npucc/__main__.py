"""`python -m npucc` is the `npucc` command."""

import sys

from npucc.cli.main import main

sys.exit(main())
