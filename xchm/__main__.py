"""``python -m xchm``."""

from xchm.cli import main

raise SystemExit(main())
