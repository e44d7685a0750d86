import sys

from npu_adapter.cli.main import main

sys.exit(main())
