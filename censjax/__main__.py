from censjax.cli import main

raise SystemExit(main())
