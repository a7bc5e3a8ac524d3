"""Numbers and length files, as people type and save them."""

import io

import numpy as np
import pytest

from samestep.cli.length_file import read_lengths
from samestep.cli.typed_numbers import count, positive
from samestep.errors import InputError


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "text",
    ["50000", "50_000", "50,000", "5e4", "5.0E+04", " 50000 ", "50000.0"],
)
def test_ways_to_type_a_count(text):
    assert count(text) == 50_000


def test_long_counts_and_small_rates():
    assert count("1,281,167") == 1_281_167
    assert positive("1e-3") == positive(".001") == 0.001
    for text in ("0,001", "1,500"):
        with pytest.raises(InputError, match=r"Write it like 0\.001"):
            positive(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("50.000", "two ways"),
        ("32k", "two ways"),
        ("50,00,0", "not a number"),
        ("10³", "not a number"),
        ("", "not a number"),
        ("inf", "not a number"),
        ("2.5", "not a whole number"),
        ("2,5", "not a number"),
        ("50 000", "not a number"),
        ("1.281.167", "not a number"),
        ("-3", "too small"),
        ("1e999", "too large"),
    ],
)
def test_counts_that_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        count(text)


@pytest.mark.parametrize(
    "data",
    [
        b"12\n1500\n7",
        b"\xef\xbb\xbf12\r\n1500\r\n\r\n7\r\n\r\n",
        b"12\r1500\r7\r",
        b"\nlength\n  12\n1,500\n7\n",
        b"# from the tokenizer\n1.2e+01\n1.5e+03\n7.0e+00\n",
        "Länge\r\n12\r\n1500\r\n7\r\n".encode("cp1252"),
        "n\r\n12\r\n1500\r\n7\r\n".encode("utf-16"),
        b'"tokens"\n"12"\n"1,500"\n"7"\n',
        b",length\n0,12\n1,1500\n2,7\n",
        b";;\nid;Tokens;\n#1;12;\n#2;1500;\n;;\n#3;7;\n",
        b"#,length\n1,12\n2,1500\n3,7\n",
        b"# id, length\n12\n1500\n7\n",
        b'text,num_tokens\n"a, b\nc",12\nd;e,"1,500"\nf,7\n',
        b"id\tlen\n1\t12\n2\t1500\n3\t7\n",
        b"[12, 1500,\n 7]\n",
        "[12, 1500, 7]".encode("utf-16"),
        npy(np.array([12, 1500, 7], np.int16)),
    ],
)
def test_ways_to_save_lengths(data):
    assert read_lengths(data) == [12, 1500, 7]


def test_a_column_by_name_or_number():
    assert read_lengths(b"src,tgt\n3,4\n5,6\n", "TGT") == [4, 6]
    assert read_lengths(b"3,4\n5,6\n", "1") == [3, 5]
    with pytest.raises(InputError, match=r"No one column is 'len'.*'src', 'tgt'"):
        read_lengths(b"src,tgt\n3,4\n", "len")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"length\r\n\r\n12\r\ntwelve\r\n", "Line 4: 'twelve' is not a number"),
        (b"12o\n7\n", "Line 1: '12o'"),
        (b"NaN\n7\n", "Line 1: 'NaN'"),
        (b"7\n#N/A\n", "Line 2: '#N/A'"),
        (b"length\nunknown\n7\n", "Line 2: 'unknown'"),
        (b"7\n0\n", "Line 2: '0' is too small"),
        (b"7\n1.500\n", "Line 2: '1.500' can be read in two ways"),
        (b"1,512\n2,128\n", "several columns.*--column"),
        (b"1 512\n2 128\n", "Line 1: '1 512' is not a number"),
        (b"Export of May\nid,length\n1,12\n", "Line 2.*If a title"),
        (b"sep=;\nid;length\n1;12\n", "a `sep=` line"),
        (b"```json\n[12, 7]\n```\n", "Line 1.*a code fence"),
        (b"text,length\na\0b,12\n", "Line 2 holds a zero byte"),
        (b"id;length\n1;12,0\n", "Line 2: '12,0'"),
        (b"1,500,3\n12\n", "several columns"),
        (b'{"lengths": [12]}', "not a flat list"),
        (b'length\n12\n""\n7\n', "Line 3.* has no length"),
        (b'""\n7\n', "Line 1.* has no length"),
        (b"[12, 7", "cannot be read"),
        (b"id\n1\n2\n", "seems to number the samples"),
        (b"12,345,678\n", "several columns"),
        (b"id,length\n1,12\n2,\n", "Line 3.* has no length"),
        (b"id,length\n1,12\n2,1,500\n3,7\n", "Line 3.* the first row's columns"),
        (b"id,length\n1,12\n2,7\nTotal,19\n", "Line 4 looks like a summary"),
        (b'12\n"7\n5\n', "Line 2 is not a row"),
        (b"[12, null]", "Item 2"),
        (b"length\n\n", "no lengths"),
        (b"", "no lengths"),
        (b"PK\x03\x04\x00\x00", "not text"),
        (npy(np.ones((2, 2))), "not a flat list"),
        (npy(np.array([{}])), "cannot be read"),
    ],
)
def test_an_unreadable_file_names_the_place(data, message):
    with pytest.raises(InputError, match=message):
        read_lengths(data)
