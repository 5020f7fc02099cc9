"""`python -m tvm_vx` is `vxc`."""

import sys

from tvm_vx.cli import main

sys.exit(main())
