import re
from pathlib import Path

from teenyc.backend.triton.workarounds import FAULTS
from teenyc.ir.opcodes import Opcode
from teenyc.passes.pipeline import PASSES

ROOT = Path(__file__).parents[1]


def test_the_passes_page_has_each_pass_in_order():
    assert re.findall(
        r"^### (\w+)", (ROOT / "docs/passes.md").read_text(encoding="utf-8"), re.MULTILINE
    ) == list(PASSES)


def test_the_ir_page_has_every_op():
    page = (ROOT / "docs/ir.md").read_text(encoding="utf-8")
    assert [code for code in Opcode if f"`{code}`" not in page] == []


def test_every_link_in_the_manual_leads_somewhere():
    broken = []
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in _anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_readme_s_table_links_every_page():
    table = (ROOT / "README.md").read_text(encoding="utf-8").partition("## Manual")[2]
    assert set(re.findall(r"\(docs/([\w-]+\.md)\)", table)) == {
        page.name for page in (ROOT / "docs").glob("*.md")
    }


def test_the_architecture_page_lists_every_workaround():
    page = (Path(__file__).parents[1] / "docs/architecture.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^\|.*\|.*\| `(\w+)` \|$", page, re.MULTILINE)) == sorted(FAULTS)
