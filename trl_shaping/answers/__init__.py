"""From a completion's text to its answer. Nothing here imports torch."""

from .choices import extract_choices
from .math.extraction import extract_math_answer
from .tags import is_think_answer_format

__all__ = ["extract_choices", "extract_math_answer", "is_think_answer_format"]
