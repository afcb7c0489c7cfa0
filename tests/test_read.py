"""Files as users save them give the clean file's frame, or a message that names the cause."""

import shutil
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from samples import DATA

import censjax as cj
from censjax.inputs.files import delimited, reader, typed

CLEAN = "y,x,region\n1.25,1234.5,north\n-2.5,20000,south\n0.125,,north\n3,15.5,east\n"
FRAME = pd.DataFrame(
    {"y": [1.25, -2.5, 0.125, 3], "x": [1234.5, 20000, np.nan, 15.5], "region": ["north", "south", "north", "east"]}
)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
R_TABLE = '"y" "x" "region"\n"1" 1.25 1234.5 "north"\n"2" -2.5 20000 "south"\n"3" 0.125 NA "north"\n"4" 3 15.5 "east"\n'


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, *columns, name="data.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return cj.read(tmp_path / name, *columns, **options)

    return write_and_read


def assert_clean(frame, expected=FRAME):
    pd.testing.assert_frame_equal(frame, expected, check_dtype=False, check_column_type=False, check_exact=True)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        GERMAN,
        GERMAN.replace("1234,5", "1.234,5").replace("20000", "20.000"),
        GERMAN.replace("1234,5", "1\u00a0234,5"),
        CLEAN.replace("1234.5", '"1,234.5"'),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",\r\n\r\n  \r\n,,,\r\n"),
        CLEAN.replace("-", "−").replace("\n3,", "\n+3e0,"),
        '\ufeff"y"' + CLEAN[1:],
        "sep=;\n" + GERMAN,
        "Household survey, 2020\nSource,Statistics office\n\n" + CLEAN,
        "Table 1;;\n;;\n" + GERMAN,
        "".join(f"{label},{line}\n" for label, line in zip(["", *"abcd"], CLEAN.splitlines(), strict=True)),
        '# Codes: 1 first, second, third, fourth\n#  2 "other\n#\n' + CLEAN,
        CLEAN.replace("\n0.125", "\n# Checked twice\n0.125") + "# End\n",
        "# Made by hand\n# " + CLEAN,
        CLEAN.replace(",,", ",NA,").replace(",", " "),
        "  " + CLEAN.replace(",,", ",NA,").replace(",", "   ").replace("\n", " \n "),
        "# " + CLEAN.replace(",,", ",nan,").replace(",", " "),
        GERMAN.replace(";;", ";NA;").replace(";", " "),
        CLEAN.replace(",north", ', "north"'),
        *(R_TABLE.replace(" ", separator) for separator in " \t,"),
        *(CLEAN.replace(",,", f",{code},") for code in ("NA", ".", ".b", "#N/A")),
    ],
)
def test_untidy_text_gives_the_clean_frame(read, content):
    assert_clean(read(content))
    assert_clean(read(content, ["x", "y"]), FRAME[["x", "y"]])


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (CLEAN + ",,Total\n", "Line 6 looks like a row of totals", {"skip_lines": [6]}),
        (CLEAN + "\nSource: a survey\n", r"Line 7 has 1 cells.*skip_lines=\[7\]", {"skip_lines": [7]}),
        (CLEAN.replace("region\n", "region\nkg,euro,\n"), r"skip_lines=\[2\] if it has units", {"skip_lines": [2]}),
        (CLEAN + "#7,8,west\n", "Line 6 starts with #", {"skip_lines": [6]}),
        ("body,money,place\n" + CLEAN, "header_line=2", {"header_line": 2}),
        (CLEAN.encode("utf-16"), "encoding=", {"encoding": "utf-16"}),
    ],
)
def test_the_option_that_a_message_names_settles_it(read, content, message, options):
    with pytest.raises(cj.DataError, match=message):
        read(content)
    assert_clean(read(content, **options))


def test_totals_without_a_label_are_found_by_their_sums(read):
    content = "y,x\n1,5\n2,6\n3,7\n4,8\n10,26\n"
    with pytest.raises(cj.DataError, match="Line 6 looks like a row of totals"):
        read(content)
    assert len(read(content, skip_lines=[])) == 5


def test_a_mark_that_could_be_either_is_never_guessed(read):
    unclear = "x;n\n1.234;1\n12.500;2\n"
    with pytest.raises(cj.DataError, match=r"Line 2: '1\.234' in column 'x' .* decimal="):
        read(unclear)
    assert read(unclear, decimal=",")["x"].tolist() == [1234, 12500]
    assert read(unclear, decimal=".")["x"].tolist() == [1.234, 12.5]
    assert read(unclear.replace(";", ","))["x"].tolist() == [1.234, 12.5]
    # Another column settles it, even one that is not loaded.
    assert read(unclear.replace(";2", ";2,5"), "x")["x"].tolist() == [1234, 12500]
    with pytest.raises(cj.DataError, match="decimal="):
        read('x,n\n"1,234",1\n5,2\n')


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no data"),
        ("y,x\n", "no rows"),
        ("1,2,a\n3,4,b\n", "header_line="),
        (CLEAN.replace("20000", "20,000"), "Line 3 has 4 cells"),
        (CLEAN.replace("0.125,,north", "0,125,,"), "Line 4 has 4 cells"),
        ("y,x\n1,0.5,2\n2,0.7,3\n", "Line 2 has 3 cells, but 2"),
        (CLEAN.replace("south", '"south'), "Line 3 .* quotes"),
        (GERMAN.replace("15,5", "15.5").replace("20000", "0,5"), "Line 5: '15.5'"),
        (CLEAN.replace("south", '"south').replace("east", 'east"'), "Line 3 .* several rows"),
        ("y\tx\n1\t5\t6\n2\t7\t8\n", "row names"),
        *(
            (f"pay;when\n1.250;{a}\n900;{a}\n", "'1.250' .* decimal=")
            for a in ("01.2020", "12.2020", "31.12", "8.30", "2020.1")
        ),
        ("y,x\n1,12%\n2,15%\n", "'12%' in column 'x' is not a plain number"),
        ("y,x\n1,$12\n2,(15)\n", "not a plain number"),
        ("y,country\n1,ZA\n2,NA\n", "Line 3: 'NA' .* na_values"),
    ],
)
def test_faulty_text_is_refused_with_its_cause(read, content, message):
    with pytest.raises(cj.DataError, match=message):
        read(content)


def test_ids_flags_limits_and_accents_keep_their_meaning(read):
    lines = [
        "id;long;flag;lab;town;land",
        "01;12345678901234567;TRUE;<0,05;Malmö;NA",
        "1;12345678901234568;FALSE;0,7;Malmo\u0308;ZA",
    ]
    frame = read("\n".join(lines), na_values=[])
    assert frame.nunique().to_dict() == {"id": 2, "long": 2, "flag": 2, "lab": 2, "town": 1, "land": 2}
    assert frame["flag"].tolist() == [1, 0] and frame["lab"].tolist() == ["<0.05", "0.7"]


def test_a_long_file_keeps_every_digit(read):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(1500, 2)) * [1e-9, 1e9], columns=["a", "b"])
    assert_clean(read(frame.to_csv(sep=";", decimal=",")), frame)


WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False, startrow=2, startcol=1),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "dta": pyreadstat.write_dta,
    "sav": pyreadstat.write_sav,
    "xpt": pyreadstat.write_xport,
    "zsav": lambda frame, path: pyreadstat.write_sav(frame, path, compress=True),
    "pq": lambda frame, path: frame.to_parquet(path),
    "xlsm": lambda frame, path: frame.to_excel(path, index=False),
    **dict.fromkeys(("tsv", "tab", "txt"), lambda frame, path: frame.to_csv(path, sep="\t", index=False)),
    # The same frame, as odfpy, xlwt, pyxlsbwriter and ReadStat wrote it.
    **dict.fromkeys(
        ("ods", "xls", "xlsb", "sas7bdat"), lambda _, path: shutil.copy(DATA / f"clean{path.suffix}", path)
    ),
}


@pytest.mark.parametrize("extension", [suffix[1:] for suffix in reader._FORMATS])
def test_every_format(tmp_path, extension):
    path, frame = tmp_path / f"data.{extension}", FRAME.assign(zero=0.0)
    WRITERS[extension](frame, path)
    path = path.rename(path.with_suffix(path.suffix.upper()))
    assert_clean(cj.read(path), frame)
    assert_clean(cj.read(path, ["region", "y"]), frame[["region", "y"]])
    with pytest.raises(cj.DataError, match=r"no column 'Regoin'\. Did you mean 'region'"):
        cj.read(path, ["y", "Regoin"])
    path.write_bytes(b"\x89\xff not such a file")
    with pytest.raises(cj.DataError, match=path.name):
        cj.read(path)
    with pytest.raises(cj.DataError, match="absent"):
        cj.read(tmp_path / f"absent.{extension}")


def test_a_files_own_missing_codes_are_missing_and_labelled_numbers_stay_numbers(tmp_path):
    labels = {"variable_value_labels": {"age": {89: "89 or older"}}}
    stata, spss = pd.DataFrame({"age": [30, 89, "a", "z"]}), pd.DataFrame({"age": [30.0, 89, 98, 99]})
    pyreadstat.write_dta(stata, tmp_path / "a.dta", missing_user_values={"age": ["a", "z"]}, **labels)
    pyreadstat.write_sav(spss, tmp_path / "a.sav", missing_ranges={"age": [{"lo": 98, "hi": 99}]}, **labels)
    for name in ("a.dta", "a.sav"):
        assert_clean(cj.read(tmp_path / name), pd.DataFrame({"age": [30, 89, np.nan, np.nan]}))


def test_cells_merged_down_a_sheet_fill_their_rows(tmp_path):
    frame = FRAME.sort_values("region", ignore_index=True)
    frame.set_index(["region", "y"]).to_excel(tmp_path / "merged.xlsx", merge_cells=True)
    assert_clean(cj.read(tmp_path / "merged.xlsx", list(frame)), frame)


def test_sheets(tmp_path):
    def workbook(**sheets):
        with pd.ExcelWriter(tmp_path / "book.xlsx") as writer:
            for name, frame in sheets.items():
                frame.to_excel(writer, sheet_name=name, index=False)
        return tmp_path / "book.xlsx"

    assert_clean(cj.read(workbook(notes=pd.DataFrame({"About": ["A survey"]}), wave=FRAME)))
    path = workbook(first=FRAME, second=pd.DataFrame({"x": [1.234, "2,5"]}))
    with pytest.raises(cj.DataError, match=r"'first', 'second' .* sheet="):
        cj.read(path)
    assert cj.read(path, sheet="second", decimal=",")["x"].tolist() == [1.234, 2.5]
    with pytest.raises(cj.OptionError, match="sheet must be one of"):
        cj.read(path, sheet="third")


@pytest.mark.parametrize(
    "options",
    [
        {"sheet": "a"},
        {"decimal": ";"},
        {"separator": "::"},
        {"encoding": "none"},
        {"header_line": 0},
        {"skip_lines": 2},
    ],
)
def test_bad_options_are_named(read, options):
    with pytest.raises(cj.OptionError, match=next(iter(options))):
        read(CLEAN, **options)


def test_repeated_names_unknown_extensions_and_limits(read, monkeypatch):
    with pytest.raises(cj.DataError, match="2 columns named 'x'"):
        read("x,y,x\n1,2,3\n", ["x"])
    with pytest.raises(cj.DataError, match="extension must be one of"):
        read(CLEAN, name="data.rds")
    monkeypatch.setattr(reader, "MAX_TEXT_BYTES", 10)
    monkeypatch.setattr(typed, "MAX_VALUES", 10)
    for content, name in ((CLEAN, "data.csv"), (FRAME.to_parquet(), "data.parquet")):
        with pytest.raises(cj.DataError, match="over the limit of 10"):
            read(content, name=name)


@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize("before", [0, 300])
@pytest.mark.parametrize("dittos", [1, 2, 3])
def test_ditto_marks_are_text(read, separator, before, dittos):
    sites = ["far"] * before + ['"', "near"] * dittos
    frame = read(
        "".join(f"{site}{separator}{v}\n" for site, v in [("site", "v"), *zip(sites, range(9, 999), strict=False)])
    )
    assert frame["site"].tolist() == sites and frame["v"].tolist() == list(range(9, 9 + len(sites)))


def test_codes_that_are_one_number_stay_apart(read):
    filler = "".join(f"2.{k},{k}.50,{k}.125\n" for k in range(1, 10)) * 30
    frame = read(f"code,fixed,free\n1.1,1.10,0.50\n{filler}1.10,1.10,2\n")
    assert frame["code"].nunique() == 11 and list(frame.dtypes[1:]) == [float, float]
    assert read("id,v\n" + "1,5\n2,6\n" * 200 + "01,7\n")["id"].nunique() == 3
    assert read("lab;n\nND<0,5;1\n1,5 U;2\nND (0,25);3\n")["lab"].tolist() == ["ND<0.5", "1.5U", "ND(0.25)"]


@pytest.mark.parametrize("seed", range(20))
def test_arrow_and_the_line_reader_agree(read, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    pools = [["1.5", "-2", "NA", "", "3e2"], ["a", '"b, c"', "é", "", '"say ""d"""'], ["7", "07", "."], ["<1", "2.5"]]
    rows = [",".join(rng.choice(pool) for pool in pools) for _ in range(400)]
    for place in rng.integers(1, 400, 3):
        rows[place] = rng.choice(["", ",,,", "  ", rows[place], '1,"two\nlines",7,<1'], p=[0.2, 0.2, 0.2, 0.3, 0.1])
    content, skipped = rng.choice(["\n", "\r\n"]).join(["Title", "w,x,y,z", *rows]), [350] * (seed % 2)
    options = {
        "columns": [None, ["x", "w"]][seed % 3 == 0],
        "skip_lines": skipped,
        "na_values": [None, ["-2"]][seed == 4],
    }
    fast = read(content, **options)
    monkeypatch.setattr(delimited._File, "_at_once", lambda *_: None)
    pd.testing.assert_frame_equal(fast, read(content, **options))


@pytest.mark.parametrize(("last", "expected"), [("NA", None), ("", None), (" P7 ", "P7"), ("o\u0308", "ö"), ("Q", "Q")])
def test_the_end_of_a_long_column_of_names_is_cleaned_too(read, last, expected):
    names = read("name,v\n" + "".join(f"Person{k:04},{k % 7}\n" for k in range(1500)) + f"{last},1\n")["name"]
    assert names[0] == "Person0000" and (pd.isna(names[1500]) if expected is None else names[1500] == expected)


def test_the_end_of_a_long_column_of_numbers_is_checked_too(read):
    start = "x;n\n" + "".join(f"{k},5;{k % 7}\n" for k in range(1500))
    assert read(start + "1.234;1\n.;1\n")["x"].iloc[-3:].fillna(0).tolist() == [1499.5, 1234, 0]
    for end in ("1.5;1\n", "1;1.234\n1;2.5\n1;2,5\n"):
        with pytest.raises(cj.DataError, match="does not fit the decimal mark"):
            read(start + end)


def test_a_plain_file_is_not_read_line_by_line(read, monkeypatch):
    monkeypatch.setattr("censjax.inputs.files.layout._gather", None)
    assert_clean(read("Title\n" + CLEAN.replace("north", '"north"') + ",,\n\nSource: us\n", skip_lines=[9]))


def test_a_workbooks_numbers_are_never_parsed_again(tmp_path):
    path, stored = tmp_path / "lab.xlsx", [1.234, 2.517, 1e-7, 1234.567]
    pd.DataFrame({"lead": [*stored, "<0,05"], "zinc": [*stored, "1.000,5"]}).to_excel(path, index=False)
    for options in ({}, {"decimal": ","}):
        frame = cj.read(path, **options)
        assert [*map(float, frame["lead"][:4]), frame["lead"][4]] == [*stored, "<0.05"]
        assert frame["zinc"].tolist() == [*stored, 1000.5]


def test_a_formula_with_no_stored_value_is_not_a_blank(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("data")
    for row in (["y", "x"], [1, 2], [3, "=A3*2"], [5, 6]):
        sheet.append(row)
    book.save(path := tmp_path / "book.xlsx")
    assert cj.read(path, "y")["y"].tolist() == [1, 3, 5]
    with zipfile.ZipFile(DATA / "clean.ods") as old, zipfile.ZipFile(other := tmp_path / "book.ods", "w") as new:
        for name in old.namelist():
            content = old.read(name).replace(
                b"</table:table-row>", b'<table:table-cell table:formula="of:=1"/></table:table-row>'
            )
            new.writestr(name, content)
    for file in (path, other):
        with pytest.raises(cj.DataError, match="formula with no stored value"):
            cj.read(file)


@pytest.mark.parametrize("extension", ["xpt", "dta", "sav", "zsav", "parquet", "xlsx"])
def test_a_truncated_file_is_refused(tmp_path, extension):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["a", "b", "c"])
    WRITERS[extension](frame, path := tmp_path / f"data.{extension}")
    whole = path.read_bytes()
    assert len(cj.read(path)) == 200
    for cut in (800, 960 + 24, 1001):
        path.write_bytes(whole[:-cut])
        with pytest.raises(cj.DataError, match=path.name):
            cj.read(path)
