import sys

from lightning_safe.cli import main

sys.exit(main())
