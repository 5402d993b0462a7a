"""The examples in a Markdown page. CONTRIBUTING.md says how they are marked."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from trl_shaping.cli import main

_MARKS = r"(<!-- not run: [^\n]+ -->\n)?(?:<!-- file: (\S+) -->\n)?"
_BLOCK = re.compile(rf'^{_MARKS}```(\w+)(?: title="([^"]+)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


class Example(NamedTuple):
    language: str
    file: str
    text: str

    def run(self, namespace):
        """Commands run in this process, which saves importing torch for each."""
        if self.file:
            Path(self.file).write_text(self.text, encoding="utf-8")
        elif self.language == "python":
            exec(self.text, namespace)
        else:
            for program, *arguments in map(shlex.split, self.text.replace("\\\n", " ").splitlines()):
                assert program == "trl-shaping"
                main(arguments)


def examples_of(page):
    found = _BLOCK.findall(page.read_text(encoding="utf-8"))
    blocks = [Example(language, file or title, text) for excuse, file, language, title, text in found if not excuse]
    return [block for block in blocks if block.file or block.language in ("python", "bash")]
