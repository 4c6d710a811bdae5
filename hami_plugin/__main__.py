from hami_plugin.cli import main

raise SystemExit(main())
