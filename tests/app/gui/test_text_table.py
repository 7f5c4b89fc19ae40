import pytest
from PySide6.QtCore import Qt
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication

from dopplerlens.app.gui.panels.text_table import Column, TableRow, TextTable


@pytest.fixture
def table(theme, qtbot):
    def build_row(index):
        table.requested_rows.add(index)
        return TableRow([f"=cmd\t{index}", f"−{index}.5"])

    table = TextTable([Column("Name", "name"), Column("Speed", "", numeric=True)], build_row)
    table.requested_rows = set()
    table.show_rows(1_000_000)
    qtbot.addWidget(table)
    table.show()
    qtbot.waitExposed(table)
    return table


def test_keys_select_rows_and_only_visible_rows_are_formatted(table):
    clicked_rows = []
    table.row_clicked.connect(clicked_rows.append)
    table.set_current(500_000)
    QTest.keyClick(table, Qt.Key.Key_Down)
    QTest.keyClick(table, Qt.Key.Key_X)
    table.grab()
    assert clicked_rows == [500_001] and 500_001 in table.requested_rows and len(table.requested_rows) < 100


def test_copied_rows_paste_as_numbers_and_text_but_not_formulas(table):
    table.set_current(1)
    QTest.keyClick(table, Qt.Key.Key_Down, Qt.KeyboardModifier.ShiftModifier)
    QTest.keyClick(table, Qt.Key.Key_C, Qt.KeyboardModifier.ControlModifier)
    assert QApplication.clipboard().text() == "Name\tSpeed\n'=cmd 1\t-1.5\n'=cmd 2\t-2.5"


def test_resized_column_keeps_its_width_when_the_rows_change(table):
    table.setColumnWidth(0, 123)
    table.show_rows(7)
    assert table.columnWidth(0) == 123
