"""A checkpoint's completions for prompts, with transformers or vLLM."""

from .local_model import Completion, LocalModel, Request

__all__ = ["Completion", "LocalModel", "Request"]
