from spotweld._cli import main

raise SystemExit(main())
