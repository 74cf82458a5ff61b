"""What the site has beyond these pages, which also have to read well as plain Markdown.

The README and the changelog become pages, and so does each example. The reference gains the
docstrings of the names that it lists, Health's rules and the commands' help. Nothing here imports
torch: mkdocstrings reads the source.
"""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
FENCE = re.compile(r"(^```.*?^```)", re.MULTILINE | re.DOTALL)
ALIASES = {"MetricList", "Metric"}
RECORDS = "LoadedBatch", "ForwardPass", "SeenLoss", "BackwardPass"
GIVEN_TO_RULES = ["facts.Facts", *(f"records.{name}" for name in RECORDS)]


class CodeInDocstrings(griffe.Extension):
    """The lines under `Example:` are code."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(
                r"^Example:\n((?:(?:    .*)?\n)*    .*)",
                r"Example:\n    ```python\n\1\n    ```",
                obj.docstring.value,
                flags=re.MULTILINE,
            )


def listed(text):
    """The public names at the start of the reference's lines."""
    starts = re.findall(r"^- (`.*?`):", text, re.MULTILINE)
    return [name for name in re.findall(r"`([\w.]+)`", " ".join(starts)) if name not in ALIASES]


def fenced(language, text):
    return f"```{language}\n{text.rstrip()}\n```\n"


def on_files(files, config):
    def add(name, content):
        files.append(File.generated(config, name, content=content))

    for source, name in (("README.md", "index.md"), ("CHANGELOG.md", "changelog.md")):
        add(name, (ROOT / source).read_text().replace("](docs/", "]("))
    examples = sorted(ROOT.glob("docs/examples/*.[ps][yh]"))
    pages = [f"## {path.name}\n\n{fenced(path.suffix[1:], path.read_text())}" for path in examples]
    add("examples.md", "\n".join(["# Examples\n", *pages]))
    return files


def on_page_markdown(markdown, page, **_):
    def to_example(match):
        if match[1] and not (ROOT / "docs/examples" / match[1]).exists():
            return match[0]  # MkDocs reports it.
        return f"](examples.md#{match[1].replace('.', '')})" if match[1] else "](examples.md)"

    markdown = re.sub(r"\]\(examples/?([\w.]*)\)", to_example, markdown)
    markdown = re.sub(r"\]\((\.\./)?CHANGELOG\.md\)", "](changelog.md)", markdown)
    markdown = with_links(markdown)
    if page.file.src_uri != "reference.md":
        return markdown
    sections = re.split(r"^(?=## )", (ROOT / "docs/reference.md").read_text(), flags=re.MULTILINE)
    return "".join(with_links(section) + "\n" + entries(section) + "\n" for section in sections)


def with_links(markdown):
    """The first mention of a public name in each section leads to its docstring."""
    names = listed((ROOT / "docs/reference.md").read_text())
    targets = {name.rpartition(".")[2]: name for name in names} | {name: name for name in names}
    seen = set()

    def link(match):
        if match[0].startswith("#"):
            seen.clear()
        if match[1] not in targets or match[1] in seen:
            return match[0]
        seen.add(match[1])
        return f"[{match[0]}][olympus_obs.{targets[match[1]]}]"

    parts = FENCE.split(markdown)
    pattern = re.compile(r"^#.*|\[[^\]]*\]\(|`([\w.]+)`|`[^`]*`", re.MULTILINE)
    parts[::2] = [pattern.sub(link, part) for part in parts[::2]]
    return "".join(parts)


def entries(section):
    found = [entry(name) for name in listed(section)]
    if section.startswith("## Health"):
        found += [entry(f"health.{name}") for name in GIVEN_TO_RULES]
        found += ["### The built-in rules\n", *sorted(rules())]
    if section.startswith("## Commands"):
        names = re.findall(r"`([a-z]+)`", section)
        found += [f"### {name}\n\n{fenced('text', help_of(name))}" for name in names]
    return "\n".join(found)


def entry(name):
    """With the members that the tests hold to be public, or for a rule and what it gets, all."""
    public = (ROOT / "tests/public_api.txt").read_text()
    members = re.findall(rf"^{name}\.(\w+)", public, re.MULTILINE)
    options = {"members": members, "inherited_members": ["__init__", *members]}
    if name.startswith(("extend.Rule", "health.")):
        options = {}
    options["show_if_no_docstring"] = True
    return f"::: olympus_obs.{name}\n    options: {json.dumps(options)}\n"


def rules():
    for path in ROOT.glob("olympus_obs/health/rules/*.py"):
        by_code = {}
        for node in ast.parse(path.read_text()).body:
            code = re.search(r"^    code = '(.*)'", ast.unparse(node), re.MULTILINE)
            if code and isinstance(node, ast.ClassDef):
                by_code.setdefault(code[1], []).append(ast.get_docstring(node))
        yield from (f"**`{code}`**: {' '.join(texts)}\n" for code, texts in by_code.items())


def help_of(command):
    arguments = [sys.executable, "-m", "olympus_obs", command, "--help"]
    environment = os.environ | {"COLUMNS": "88"}
    return subprocess.check_output(arguments, cwd=ROOT, env=environment, text=True)
