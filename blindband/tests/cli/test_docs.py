import re

import pytest

from blindband.tests.pages import ROOT, blocks, examples, run_example


def test_the_output_in_the_docs_is_what_the_commands_print(run):
    shown = [part for block in blocks("console") for part in block.split("$ python ")[1:]]
    assert len(shown) >= 2
    for part in shown:
        command, _, text = part.partition("\n")
        status, out, _ = run(command)
        pattern = "".join(
            "(.*\n)*" if x == "...\n" else re.escape(x) for x in text.splitlines(True)
        )
        assert status == 0 and re.fullmatch(pattern, out), f"{command} now prints\n{out}"


@pytest.mark.parametrize("code", examples(with_peers=False), ids=lambda code: code[-30:])
def test_the_examples_in_the_docs_run_as_shown(code):
    run_example(code)


def test_the_table_of_models_is_what_the_script_finds(ask):
    page = (ROOT / "docs" / "stacks.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| [^|`]+ \| `(.+)` \| .+ \| (\S+) \| (\S+) \| (\S+) \|$", page, re.M)
    assert len(rows) >= 10
    for stack, *cells in rows:
        command = f"reachable.py --stack '{stack}' --context 1M --no-measure"
        own, streamed = ask(command), ask(f"{command} --window 2044 --sinks 4")
        ((edge, _),) = own["depths"][0]["support"]
        found = [edge and 2**20 - edge, *(x["first_blind_context"] for x in (own, streamed))]
        assert [f"{x:,}" if x else "never" for x in found] == [
            cell.replace("all", "never") for cell in cells
        ]
