"""`trl-shaping train` as a script: accelerate launch scripts/train.py --config X.yaml"""

import sys

from trl_shaping.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
