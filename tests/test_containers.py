"""The same data give the same columns from every container and file, and a column's type decides what it is."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pyreadstat
import pytest
from samples import assert_same_fit

import censjax as cj
from censjax.inputs import limits
from censjax.inputs.table import Table

N = 600


def sample(seed):
    rng = np.random.default_rng(seed)
    w, u, e = rng.normal(size=(3, N))
    frame = pd.DataFrame({"y": w + u + e, "x": np.maximum(w + u, 0), "w": w, "flag": rng.random(N) < 0.5})
    frame["digits"] = pd.Categorical(rng.choice(list("1234"), N))
    frame["word"] = rng.choice(["north", "south", "west"], N)
    frame["code"] = rng.choice(["1.1", "1.10", "02", "2"], N)
    frame["id"] = pd.array(10**17 + np.arange(N) // 5, dtype="Int64")
    for name in ("w", "digits", "word", "id"):
        frame[name] = frame[name].mask(rng.random(N) < 0.03)
    return frame


def in_chunks(frame):
    """Each chunk has a dictionary of its own, which holds a null."""
    table = pa.Table.from_pandas(frame)
    parts = (table["word"][:7], table["word"][7:])
    word = pa.chunked_array(part.combine_chunks().dictionary_encode(null_encoding="encode") for part in parts)
    return table.set_column(table.schema.get_field_index("word"), "word", word)


def masked(column):
    filler = column.dropna().iloc[0]
    return np.ma.array([filler if pd.isna(value) else value for value in column], mask=column.isna())


CONTAINERS = {
    "nullable": lambda f: f.convert_dtypes(),
    "arrow-backed": lambda f: pa.Table.from_pandas(f).to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True),
    "arrow": pa.Table.from_pandas,
    "batch": pa.RecordBatch.from_pandas,
    "chunks": in_chunks,
    "polars": pl.from_pandas,
    "enum": lambda f: pl.from_pandas(f).cast({"digits": pl.Enum(list("1234"))}),
    "series": lambda f: {n: c.set_axis(np.random.default_rng(len(n)).permutation(N)) for n, c in f.items()},
    "polars series": lambda f: pl.from_pandas(f).to_dict(),
    "arrow arrays": lambda f: {name: pa.array(column) for name, column in f.items()},
    "lists": lambda f: {n: [np.nan if pd.isna(v) else v for v in c] for n, c in f.items()} | {"digits": f.digits.array},
    "numpy text": lambda f: dict(f, word=np.array([np.nan if pd.isna(word) else word for word in f.word])),
    "masked": lambda f: {n: masked(c) for n, c in f.items()} | {"digits": f.digits},
}
# These formats have no categories and no long integers, so such columns are text, and the formula says C().
FILES = {
    "csv": lambda f, path: f.to_csv(path, index=False),
    "txt": lambda f, path: f.to_csv(path, index=False, sep=" ", na_rep="NA"),
    "xlsx": lambda f, path: f.to_excel(path, index=False),
    "dta": pyreadstat.write_dta,
    "sav": pyreadstat.write_sav,
    "xpt": pyreadstat.write_xport,
}


def fit(data, digits="digits"):
    formula = f"y ~ cens(x, lower=0) + w + flag + {digits} + C(word, levels=['north', 'south', 'west']) + C(code)"
    return cj.mle(formula, data, dist="normal", cluster="id")


@pytest.mark.parametrize("seed", range(2))
def test_every_container_file_and_stream_gives_one_fit(seed, tmp_path):
    frame = sample(seed)
    expected, fits = fit(frame), [fit(convert(frame)) for convert in CONTAINERS.values()]
    labels = {name: [None if pd.isna(label) else str(label) for label in frame[name]] for name in ("digits", "id")}
    for extension, write in FILES.items():
        write(frame.assign(flag=1.0 * frame.flag, **labels), path := tmp_path / f"data.{extension}")
        fits.append(fit(cj.read(path), "C(digits)"))
    frame.to_parquet(tmp_path / "data.parquet", row_group_size=100)
    frame.dropna(subset="digits").to_parquet(tmp_path / "parts", partition_cols=["digits"])
    fits += [fit(cj.read(tmp_path / "data.parquet")), fit(cj.stream(tmp_path / "data.parquet", 250))]
    for other in (*fits, fit(cj.stream(tmp_path / "parts"))):
        assert_same_fit(other, expected, 1e-7)
        assert other.nobs == expected.nobs and other.df_inference == 119


def test_a_categorys_order_and_a_decimals_value_are_kept():
    levels = pd.DataFrame({"g": pd.Categorical(["b", "a", None], ["b", "a"])})
    for data in (pa.Table.from_pandas(levels), pl.from_pandas(levels).cast(pl.Enum(["b", "a"]))):
        assert list(Table(data).values("g").categories) == ["b", "a"]
    written = [f"{k / 1000:.3f}" for k in range(2000)]
    for column in (written, list(map(Decimal, written)), [text.encode() for text in written]):
        assert Table({"v": column}).values("v").tolist() == list(map(float, written))


@pytest.mark.parametrize("container", [lambda f: f, dict, lambda f: {n: np.array(c) for n, c in f.items()}])
def test_a_later_edit_of_the_data_does_not_reach_what_was_read(container):
    data = container(pd.DataFrame({"a": [1.0, 2], "b": pd.array([1.0, 2]), "g": pd.Categorical([1, 2])}))
    columns = [Table(data).values(name) for name in "abg"]
    for name in "abg":
        if isinstance(data, dict):
            data[name][0] = 2
        else:
            data.loc[0, name] = 2
    assert [list(column) for column in columns] == [[1, 2]] * 3


def test_long_ids_stay_apart_or_are_refused():
    ids = 10**17 + np.arange(6)
    table = Table({"id": ids, "lossy": ids * 1.0}, missing_codes={"id": [10**17]})
    assert table.ids("id").nunique() == len(table.values("id", labels=True).categories) == 5
    with pytest.raises(cj.DataError, match="may have merged"):
        table.ids("lossy")


@pytest.mark.parametrize(
    "column",
    [
        np.float32([99.9, 1, -9]),
        np.float32([99.9, 1, -9]).astype(float),
        pd.array([99.9, 1, -9], dtype="Float32"),
        [float(np.float32(99.9)), 0.1, -9],
        ["99.90", "1", " -9.0"],
        [99.9, "1", "-9"],
        pd.Categorical(["99.9", "1", "-9"]),
    ],
)
@pytest.mark.parametrize("codes", [[99.9, -9], ["99.9", "-9"], {"v": np.array([99.9, -9])}])
def test_a_missing_code_matches_however_it_is_stored(column, codes):
    assert pd.isna(Table({"v": column}, codes).values("v")).tolist() == [True, False, True]


def test_a_code_is_not_rounded_onto_a_real_value():
    assert not np.isnan(Table({"v": [1e8, 0.1]}, [99_999_999]).values("v")).any()


@pytest.mark.parametrize("zero", [2.0**-260, 5.39760534693403e-79, 5.397605e-79, 5.4e-79, "5.3976e-79"])
def test_the_sas_zero_with_any_number_of_digits(zero):
    assert Table({"v": [zero, 1e-70]}).values("v").tolist() == [0, 1e-70]


DAYS = pd.Series(pd.date_range("2020-01-01", periods=20))


@pytest.mark.parametrize(
    "column",
    [
        ["-"] * 13 + list("0101010"),
        ["<1"] * 10 + ["<2", "ND"] * 4 + ["3.5"] * 2,
        ["?", "refused", "absent", "later"] * 4 + list("1234"),
        [f"{k},5" for k in range(20)],
        [f"${k}" for k in range(20)],
        [f"{k}.5 kg" for k in range(20)],
        *(DAYS, DAYS.dt.date, DAYS.dt.to_period("D"), DAYS - DAYS[0], pa.array(DAYS.dt.date)),
        *(DAYS.dt.strftime(form) for form in ("%Y-%m-%d", "%Y-%m-%dT%H:%M", "%d.%m.%Y", "%m/%d/%y", "%d%b%Y", "%m.%Y")),
        [datetime.time(hour) for hour in range(20)],
    ],
)
def test_numbers_among_words_and_dates_are_dummies_only_on_request(column):
    table = Table({"v": column})
    with pytest.raises(cj.DataError, match=r"write C\(v\)"):
        table.values("v")
    assert len(table.values("v", labels=True).categories) == pd.Series(np.asarray(column)).nunique()


@pytest.mark.parametrize("write", [pyreadstat.write_dta, pyreadstat.write_sav])
def test_dates_from_stata_and_spss_are_no_dummies(write, tmp_path):
    write(pd.DataFrame({"day": DAYS.dt.date}), path := tmp_path / f"a.{write.__name__[-3:]}")
    with pytest.raises(cj.DataError, match="holds dates"):
        Table(cj.read(path)).values("day")


@pytest.mark.parametrize("labels", [["0", "1-5", "6 or more"], ["<18", "18-64", ">64"], ["<5", ">=5"], ["1st", "2nd"]])
def test_labels_with_digits_are_still_categories(labels):
    assert set(Table({"v": labels * 3}).values("v").categories) == set(labels)


def write_parts(folder, *parts):
    folder.mkdir(exist_ok=True)
    for number, part in enumerate(parts):
        pyarrow.parquet.write_table(pa.table(part), folder / f"part-{number}.parquet")
    return folder


def test_a_folders_parts_are_widened_to_one_type_and_one_set_of_levels(tmp_path):
    def labels(*values, index):
        return pa.array(values).cast(pa.dictionary(index, pa.string()))

    first = {
        "a": pa.array([1, 2], pa.int8()),
        "b": np.float32([0.5, 1]),
        "g": labels("2", "2", index=pa.int8()),
        "n": [None] * 2,
    }
    second = {"b": [0.1, 1e300], "a": [1000.5, 3], "g": labels("1", "2", index=pa.int32()), "n": [7, 8], "more": [1, 2]}
    folder = write_parts(tmp_path / "data.parquet", first, second)
    for name in ("README.md", "_SUCCESS", ".part-0.parquet.crc"):
        (folder / name).write_text("notes")
    parts = list(cj.stream(folder, 2).frames(lambda name: True))
    assert [list(part["g"].cat.categories) for part in parts] == [["2", "1"]] * 2
    for whole in (pd.concat(parts), cj.read(folder)):
        assert whole[["a", "b", "g"]].to_numpy().T.tolist() == [[1, 2, 1000.5, 3], [0.5, 1, 0.1, 1e300], list("2212")]
        assert whole["n"].sum() == 15 and whole["more"].sum() == 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("part-9.parquet", b"", "part-9"),
        ("part-9", b"PAR1 cut short", "part-9"),
        ("more.csv", b"a\n3\n", "more.csv"),
        ("_delta_log/0.json", b"{}", "Delta table"),
        ("metadata/v1.metadata.json", b"{}", "Iceberg table"),
        ("part-9.parquet", pd.DataFrame({"a": ["x"]}).to_parquet(), "incompatible types"),
        ("part-9.parquet", pd.DataFrame({"a": [0.5]}).to_parquet(), "not in range"),
    ],
    ids=range(7),
)
def test_a_folder_that_is_not_one_table_is_refused(tmp_path, name, content, message):
    earlier = cj.stream(folder := write_parts(tmp_path / "data", {"a": [1, 2**60 + 1]}))
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(content)
    with pytest.raises(cj.DataError, match=message):
        list(cj.stream(folder).frames(bool))
    with pytest.raises(cj.DataError, match=f"have changed|{message}"):
        list(earlier.frames(bool))


@pytest.mark.parametrize(
    ("listing", "file"),
    [("0::/jobs/7/step", "jobs/7/memory.max"), ("4:memory:/docker/a", "memory/memory.limit_in_bytes")],
)
def test_a_containers_memory_cap_is_found(tmp_path, listing, file):
    (tmp_path / file).parent.mkdir(parents=True)
    for name, content in ((file, "2000000\n"), ("memory.max", "max\n"), ("cgroup", listing)):
        (tmp_path / name).write_text(content)
    assert limits._caps(tmp_path / "cgroup", tmp_path) == [2_000_000]
