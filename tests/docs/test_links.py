"""Every example in the documentation is run by a test, and every link resolves."""

import re

from daemon_process import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Examples that cannot be run unmodified, with the reason.
UNTESTED_EXAMPLES = {
    ("cluster.md", "yaml"): "needs a Kubernetes cluster",
    ("deployment.md", "sh"): "installs on the host; tests/deploy does the same in a minimal root",
    ("gpu.md", "sh"): "needs another host, with a GPU",
    ("performance.md", "sh"): "takes an hour; CI's peers stage runs a few of its lines",
}


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def test_every_example_is_run():
    test_sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    tested_examples = set(
        re.findall(r'code_blocks\(\s*"(?:\.\./)?([\w.]+)",\s+"(\w+)"', test_sources)
    )
    # Output and synopses have no language, or "text".
    examples = {
        (page.name, language)
        for page in PAGES
        for language in re.findall(r"^```(?!text)(\w+)", page.read_text(), re.MULTILINE)
    }
    assert examples - tested_examples == UNTESTED_EXAMPLES.keys()


def test_every_link_resolves():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page)):
            target = page.parent / path if path else page
            headings = (
                re.findall(r"^#+ (.*)", read_prose(target), re.M)
                if anchor and target.exists()
                else []
            )
            anchors = {
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            }
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
