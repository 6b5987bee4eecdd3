import sys

from gpucoco.cli import main

sys.exit(main())
