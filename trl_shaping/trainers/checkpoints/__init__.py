"""What a GRPO run saves beside transformers' checkpoint, so that it resumes exactly."""
