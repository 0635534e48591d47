"""The manual shows the figures that were measured."""

from benchmarks import report, results


def test_the_tables_and_the_chart_come_from_the_results():
    figures, text = results.load(), (report.DOCS / "performance.md").read_text()
    assert text.count("<!-- end -->") == 11
    assert report.page(text, figures) == text
    assert report.chart(report.kinds_of_model(figures)) == (report.DOCS / "latency.svg").read_text()
