"""`trl-shaping sft` as a script: accelerate launch scripts/sft.py --config X.yaml"""

import sys

from trl_shaping.cli import main

if __name__ == "__main__":
    main(["sft", *sys.argv[1:]])
