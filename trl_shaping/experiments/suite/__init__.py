"""The diagnostic suite: methods against GRPO on six small tasks."""
