"""Self-contained HTML reports on a model's failures and on the label review."""

from dopplerlens.app.report.failures import ReportSummary, check_report_options, write_report
from dopplerlens.app.report.review import write_review_report

__all__ = ["ReportSummary", "check_report_options", "write_report", "write_review_report"]
