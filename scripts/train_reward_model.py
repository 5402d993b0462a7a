"""`trl-shaping reward-model` as a script: accelerate launch scripts/train_reward_model.py --config X.yaml"""

import sys

from trl_shaping.cli import main

if __name__ == "__main__":
    main(["reward-model", *sys.argv[1:]])
