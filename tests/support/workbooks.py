"""Write tables as Excel saves them: as text, or as a minimal .xlsx workbook with shared strings."""

import csv
from xml.sax.saxutils import escape, quoteattr
from zipfile import ZIP_DEFLATED, ZipFile

_MAIN = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
_RELATIONS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_PACKAGE = "http://schemas.openxmlformats.org/package/2006/relationships"
FILE_FORMATS = ("utf-8", "cp1252", "utf-16", "xlsx")
_SEPARATORS = {"cp1252": ";", "utf-16": "\t"}


def write_table_file(directory, rows, file_format="utf-8", name="table"):
    if file_format == "xlsx":
        return write_workbook(directory / f"{name}.xlsx", Sheet1=rows)
    with (path := directory / f"{name}.csv").open("w", encoding=file_format, newline="") as file:
        csv.writer(file, delimiter=_SEPARATORS.get(file_format, ",")).writerows(rows)
    return path


def write_workbook(path, **worksheets):
    """Write each worksheet's rows, given as a list or by row number. `None` and `""` are empty cells."""
    strings = {}
    sheets = ""
    relations = ""
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        for number, (name, rows) in enumerate(worksheets.items(), 1):
            sheets += f'<sheet name={quoteattr(name)} sheetId="{number}" r:id="rId{number}"/>'
            relations += _format_relation(number, "worksheet", f"worksheets/sheet{number}.xml")
            numbered_rows = rows.items() if isinstance(rows, dict) else enumerate(rows, 1)
            content = "".join(_format_row(*row, strings) for row in numbered_rows)
            archive.writestr(
                f"xl/worksheets/sheet{number}.xml",
                f'<worksheet xmlns="{_MAIN}"><sheetData>{content}</sheetData></worksheet>',
            )
        items = "".join(f'<si><t xml:space="preserve">{escape(text)}</t></si>' for text in strings)
        parts = {
            "xl/sharedStrings.xml": f'<sst xmlns="{_MAIN}">{items}</sst>',
            "xl/workbook.xml": f'<workbook xmlns="{_MAIN}" xmlns:r="{_RELATIONS}">'
            f"<sheets>{sheets}</sheets></workbook>",
            "xl/_rels/workbook.xml.rels": f'<Relationships xmlns="{_PACKAGE}">{relations}</Relationships>',
            "_rels/.rels": f'<Relationships xmlns="{_PACKAGE}">'
            f"{_format_relation(1, 'officeDocument', 'xl/workbook.xml')}</Relationships>",
        }
        for name, content in parts.items():
            archive.writestr(name, content)
    return path


def _format_relation(number, kind, target):
    return f'<Relationship Id="rId{number}" Type="{_RELATIONS}/{kind}" Target="{target}"/>'


def _format_row(number, values, strings):
    cells = ""
    for index, value in enumerate(values):
        if value in (None, ""):
            continue
        kind, content = (
            ("s", strings.setdefault(value, len(strings))) if isinstance(value, str) else ("n", value)
        )
        cells += f'<c r="{_format_column(index)}{number}" t="{kind}"><v>{content}</v></c>'
    return f'<row r="{number}">{cells}</row>'


def _format_column(index):
    return (_format_column(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)
