"""`python -m agentstream`."""

from agentstream.cli.main import main

raise SystemExit(main())
