"""JUnit XML: a suite for each model, a test for each stage."""

from __future__ import annotations

from xml.etree import ElementTree

from ..results import Report, Status
from .common import describe_transforms, escape_unprintable

_TAGS = {Status.FAILED: "failure", Status.SKIPPED: "skipped"}


def _set_counts(element: ElementTree.Element) -> None:
    for name, tag in {
        "tests": "testcase",
        "failures": "failure",
        "errors": "error",
        "skipped": "skipped",
    }.items():
        element.set(name, str(len(element.findall(f".//{tag}"))))


def render_junit(reports: list[Report]) -> str:
    root = ElementTree.Element("testsuites", name="fftconvert")
    for report in reports:
        model = escape_unprintable(report.model)
        suite = ElementTree.SubElement(root, "testsuite", name=model)
        cases = [
            (s.name.value, _TAGS.get(s.status), s.detail)
            for s in (report.check.stages if report.check else ())
        ]
        if report.error and not any(tag == "failure" for _, tag, _ in cases):
            cases.append(("check", "error", report.error))
        for name, tag, detail in cases:
            case = ElementTree.SubElement(suite, "testcase", classname=model, name=name)
            attributes = {"message": escape_unprintable(detail)} if tag else {}
            ElementTree.SubElement(case, tag or "system-out", attributes).text = escape_unprintable(
                detail
            )
        if transforms := describe_transforms(report):
            ElementTree.SubElement(suite, "system-out").text = escape_unprintable(transforms)
        _set_counts(suite)
    _set_counts(root)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'
