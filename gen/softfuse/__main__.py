from softfuse.cli import main

raise SystemExit(main())
