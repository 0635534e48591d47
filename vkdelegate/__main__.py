import sys

from vkdelegate.cli import main

sys.exit(main())
