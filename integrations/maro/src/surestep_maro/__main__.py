import sys

from surestep_maro.cli import main

sys.exit(main())
