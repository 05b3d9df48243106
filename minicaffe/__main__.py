"""`python -m minicaffe`, which is the `minicaffe` command."""

import sys

from minicaffe.cli import main

sys.exit(main())
