import sys

from lowcast.cli.main import main

sys.exit(main())
