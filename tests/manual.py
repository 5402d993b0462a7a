"""The examples in a Markdown page. CONTRIBUTING.md says how they are marked. `python manual.py PAGE` runs them."""

import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import trl_shaping
from trl_shaping.cli import main

_MARKS = r"(<!-- not run: [^\n]+ -->\n)?(?:<!-- file: (\S+) -->\n)?"
_BLOCK = re.compile(rf'^{_MARKS}```(\w+)(?: title="([^"]+)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


class Example(NamedTuple):
    language: str
    file: str
    text: str

    def run(self, namespace):
        """Our commands run in this process, which saves importing torch for each."""
        if self.file:
            Path(self.file).write_text(self.text, encoding="utf-8")
        elif self.language == "python":
            exec(self.text, namespace)
        else:
            for program, *arguments in map(shlex.split, self.text.replace("\\\n", " ").splitlines()):
                if program == "trl-shaping":
                    main(arguments)
                else:
                    subprocess.run([Path(sys.executable).with_name(program), *arguments], check=True)


def examples_of(page):
    found = _BLOCK.findall(page.read_text(encoding="utf-8"))
    blocks = [Example(language, file or title, text) for excuse, file, language, title, text in found if not excuse]
    return [block for block in blocks if block.file or block.language in ("python", "bash")]


if __name__ == "__main__":
    namespace = {"__name__": "__main__"}
    for example in examples_of(Path(sys.argv[1])):
        example.run(namespace)
    print(f"The examples ran with {trl_shaping.__file__}")
