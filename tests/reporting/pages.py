"""A page read back by an HTML parser, and a log to make one from."""

import json
from html.parser import HTMLParser

from safedist._reporting.report import write_report

HOSTILE = "\"'><script>alert(1)</script><img src=x onerror=y>{{ 7*7 }}&amp;"


class Page(HTMLParser):
    def __init__(self, path):
        """A folder's report is written first."""
        super().__init__()
        if path.is_dir():
            write_report(path)
        self.source, self.elements, self.texts = (path / "report.html" if path.is_dir() else path).read_text(), [], []
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts += [text.strip()] * bool(text.strip())

    def all(self, wanted):
        return [attributes for tag, attributes in self.elements if tag == wanted]

    def beside(self, label):
        return self.texts[self.texts.index(label) + 1]

    def charts(self):
        return [svg["aria-label"].removesuffix(", by step") for svg in self.all("svg")]


def write_log(folder, rows):
    lines = (json.dumps({"step": step, "epoch": 0, **row}) + "\n" for step, row in enumerate(rows, 1))
    (folder / "metrics.jsonl").write_text("".join(lines))
