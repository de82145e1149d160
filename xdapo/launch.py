"""python -m xdapo.launch CONFIG [key=value ...]"""

import sys

from xdapo.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
