"""What a provider of traces replies, and whether that is a usable trace."""

import re
from typing import NamedTuple

from ..answers.parts import REASONING, final_reply, parts_of
from ..answers.tags import reasoning_of, think_blocks

_NORMAL_ENDS = {"stop", "eos", "eos_token", "end_turn", "stop_sequence"}
_FILTERED = ("content_filter", "refusal", "safety", "recitation")
_SPOKEN_REFUSAL = re.compile(
    r"(?:(?:I['’]m |I am )?sorry,? (?:but )?|I apologi[sz]e,? (?:but )?|As an AI[^,]{0,30}, )?"
    r"I(?: cannot| can['’]t| won['’]t| will not|(?:['’]m| am) (?:unable|not able) to) "
    r"(?:help|assist|comply|provide|answer|fulfil|do that)",
    re.IGNORECASE,
)
_LONGEST_REFUSAL = 400


class Reply(NamedTuple):
    """A reply as it was received. It is judged each time that it is read."""

    text: str
    # Some servers send the reasoning in a field of its own.
    reasoning: str = ""
    refusal: str = ""
    finish_reason: str | None = None
    # This is the model that answered. A provider may put another in the place of ours.
    model: str | None = None

    @property
    def trace(self) -> str:
        """A provider's own reasoning comes second, because it speaks freely of the answer key in the prompt."""
        return think_blocks(self.text) or reasoning_of(self.reasoning) or reasoning_of(self.text)

    @property
    def problem(self) -> str | None:
        """Why this is no usable trace: "refused", "cut off" or "empty"."""
        ending = (self.finish_reason or "stop").lower()
        text = self.text.strip()
        spoken = final_reply(text).strip()
        says_no = len(spoken) < _LONGEST_REFUSAL and _SPOKEN_REFUSAL.match(spoken)
        if self.refusal or says_no or ending.startswith(_FILTERED):
            return "refused"
        is_unfinished = any(part.kind == REASONING and not part.is_whole for part in parts_of(text)[-1:])
        if ending not in _NORMAL_ENDS or is_unfinished:
            return "cut off"
        return None if self.trace else "empty"
