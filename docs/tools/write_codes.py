"""Write the page of problem codes from their definitions."""

from pathlib import Path

from lit_collate.problems.codes import import_all_codes

PAGE = Path(__file__).parents[1] / "reference" / "codes.md"
INTRODUCTION = """\
<!-- Written by `make reference` from each `Code` in the source. Do not edit. -->

# Problem codes

Every error and warning starts with its code in brackets, and holds it as `code`. The message then
says where, what was found and the fix. One fault gives one problem, under its most specific code.

An error stops a validator and fails an audit, and a warning does neither. What is marked *audit*
is only counted there, because correct use has it too.
Validators and audits take `ignore=["a-code"]`.
"""


def page() -> str:
    import_all_codes("lit_collate")
    lines = [INTRODUCTION]
    for name, code in sorted(import_all_codes("fastai_ext").items()):
        lines += [f"## {name}\n", f"*{code.severity.capitalize()}.* {code.meaning}\n"]
        lines.append(f"{code.fix}\n")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
