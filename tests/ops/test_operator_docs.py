from scripts.operator_table import PAGE, current_page


def test_the_documented_operators_are_the_registered_ones():
    is_current = PAGE.read_text(encoding="utf-8") == current_page()
    assert is_current, "Run `python scripts/operator_table.py`."
