"""TRL's async trainer with shaping, and its rollout process."""
