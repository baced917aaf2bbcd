import csv

import pandas as pd

from napari_segjury.io.tables import write_csv


def test_csv_escapes_formula_prefixes(tmp_path):
    table = pd.DataFrame(
        {"@x": [-1.5, 2], "note": ["-a", "细胞"]}, index=pd.Index(["=1+1", "<b>x"], name="method")
    )
    write_csv(table, tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [["method", "'@x", "note"], ["'=1+1", "-1.5", "'-a"], ["<b>x", "2.0", "细胞"]]
    assert table.index[0] == "=1+1"
