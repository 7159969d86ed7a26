"""`python -m shardwise` is the `shardwise` command."""

import sys

from shardwise._tools.command_line import main

sys.exit(main())
