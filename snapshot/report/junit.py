"""A document as JUnit XML: a suite for each comparison, and a case for each group of changes."""

from __future__ import annotations

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from snapshot.report.document import VERDICTS, Document, Section
from snapshot.report.text import fact_lines

_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def to_junit(document: Document) -> str:
    root = Element("testsuites", name=document.command)
    # An exit code of 2 must show as an error even when every comparison was skipped.
    undecided = document.status == "could not tell" and all(
        section.status != document.status for section in document.sections
    )
    if undecided or document.facts or document.next_steps or len(document.sections) > 1:
        case = _case(SubElement(root, "testsuite", name=document.command), "result")
        if undecided:
            SubElement(case, "error", message=document.verdict_line)
        lines = [document.verdict_line, *map(str, fact_lines(document.facts)), *document.next_steps]
        SubElement(case, "system-out").text = "\n".join(lines)
    for section in document.sections:
        _add_suite(root, section)
    for element in (root, *root):
        element.attrib.update({name: str(len(element.findall(f".//{tag}"))) for name, tag in _COUNTED.items()})
    indent(root)
    # ASCII with character references is the same XML in every locale.
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="us-ascii").decode()}'


def _add_suite(root: Element, section: Section) -> None:
    suite = SubElement(root, "testsuite", name=section.title)
    case = _case(suite, "summary")
    verdict = f"{VERDICTS[section.status]}: {section.headline}"
    text = "\n".join([verdict, *map(str, fact_lines(section.facts))])
    if section.status == "skipped":
        SubElement(case, "skipped", message=section.summary)
    elif section.status == "could not tell":
        SubElement(case, "error", message=verdict).text = text
    elif section.fails_as_a_whole:
        SubElement(case, "failure", message=verdict).text = text
    else:
        SubElement(case, "system-out").text = text
    for group in section.groups:
        for item in group.items:
            case = _case(suite, " ".join([group.label, *item.plain_lines[:1]]))
            text = "\n".join([group.heading, *item.plain_lines, group.remedy]).rstrip()
            if group.fails:
                SubElement(case, "failure", type=group.label, message=group.heading).text = text
            else:
                SubElement(case, "system-out").text = text


def _case(suite: Element, name: str) -> Element:
    return SubElement(suite, "testcase", classname=suite.attrib["name"], name=name)
