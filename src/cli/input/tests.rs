//! Every input is either read correctly, or refused with its line number and the cause.

use std::io::{self, Cursor, Read};

use encoding_rs::{UTF_16BE, UTF_16LE};
use keylane_core::limits::PAYLOAD_BYTES;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{Error, Format, Options, Reader, Row};
use crate::cli::tests::assert_contains;

fn keyed(field: &str) -> Options {
    Options { key_field: Some(field.into()), ..Options::default() }
}

/// Returns one byte at a time, to exercise every buffer boundary.
struct Trickle(Cursor<Vec<u8>>);

impl Read for Trickle {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(&mut buffer[..1])
    }
}

fn read(input: impl AsRef<[u8]>, options: &Options) -> Vec<Result<Row, String>> {
    let all = |input: Box<dyn Read>| match Reader::open(input, options.clone()) {
        Ok(reader) => reader.map(|row| row.map_err(|error| error.to_string())).collect(),
        Err(error) => vec![Err(error.to_string())],
    };
    let input = Cursor::new(input.as_ref().to_vec());
    let rows: Vec<_> = all(Box::new(input.clone()));
    assert_eq!(rows, all(Box::new(Trickle(input))));
    rows
}

fn rows(input: impl AsRef<[u8]>, field: &str) -> Vec<(String, Value)> {
    let rows = read(input, &keyed(field)).into_iter().map(Result::unwrap);
    rows.map(|row| (row.key, serde_json::from_slice(&row.payload).unwrap())).collect()
}

fn first_error(input: impl AsRef<[u8]>, field: &str) -> String {
    read(input, &keyed(field)).into_iter().find_map(Result::err).expect("an error")
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let plain = "id,city,n\nzoë,Köln,1\nbo,東京,2\n";
    let forms: Vec<Vec<u8>> = vec![
        plain.into(),
        plain.trim_end().into(),
        format!("\u{feff}{plain}").into(),
        plain.replace('\n', "\r\n").into(),
        plain.replace('\n', "\r").into(),
        plain.replace(',', ";").into(),
        plain.replace(',', "\t").into(),
        plain.replace(',', "|").into(),
        plain.replace(',', ", ").into(),
        plain.replace('\n', ",\n").into(),
        plain.replace('\n', "\n\n  \n,,\n").into(),
        utf16(&format!("\u{feff}{plain}"), u16::to_le_bytes),
        utf16(&format!("\u{feff}{plain}"), u16::to_be_bytes),
        utf16(
            &format!("\u{feff}{plain}").replace(',', "\t").replace('\n', "\r\n"),
            u16::to_le_bytes,
        ),
        format!("Cities, by id\n\n{plain}").into(),
        format!("Report,,\n,,\n{plain}").into(),
        format!("[Report]\n# Exported: today\nSorted by,id,\n{plain}").into(),
        format!("sep=;\n{}", plain.replace(',', ";")).into(),
        "id,city,n\nzoë,Köln,1,\nbo,東京,2,\n".into(),
        "\"id\", \"city\",n \n\"zoë\", \"Köln\",1\nbo,\"東京\" ,\"2\"".into(),
        "id,city,n\nzoë,Köln,1\n\u{feff}id,city,n\nbo,東京,2\n".into(),
    ];
    let expected = [
        ("zoë".to_owned(), json!({"id": "zoë", "city": "Köln", "n": "1"})),
        ("bo".to_owned(), json!({"id": "bo", "city": "東京", "n": "2"})),
    ];
    for form in forms {
        assert_eq!(rows(&form, "id"), expected, "{:?}", String::from_utf8_lossy(&form));
    }
}

#[test]
fn a_field_is_found_in_any_letter_case_but_never_guessed() {
    assert_eq!(
        rows("User ID,n\n 7 ,1", "user_id"),
        [("7".into(), json!({"User ID": " 7 ", "n": "1"}))]
    );
    assert_eq!(rows("ID,id\na,b", "id")[0].0, "b");
    assert_eq!(rows(r#"{"UserId":"a"}"#, "user_id")[0].0, "a");
    assert_contains(&first_error("ID,Id\na,b", "id"), &[r#"could be "ID" or "Id""#]);
}

#[test]
fn no_cell_is_lost_to_a_missing_or_repeated_name() {
    let expected = json!({"column_1": "0", "id": "a", "x": "1", "x_4": "2"});
    assert_eq!(rows(",id,x,x\n0,a,1,2", "id")[0].1, expected);
    assert_eq!(rows("id\nid\nb", "id").len(), 2);
    assert_eq!(rows("id\tsays\na\t\"hi\" twice", "id")[0].1["says"], "\"hi\" twice");
    assert_eq!(rows("id,\"unit\nprice\"\na,1", "id")[0].1["unit\nprice"], "1");
}

#[test]
fn json_keys_may_be_nested_or_numbers_and_the_line_is_the_payload() {
    let line =
        r#"{"a": {"b": [{"c": "deep"}], "d.e": 12.0}, "big": 123456789012345678901, "e": 1.2e1}"#;
    for (path, key) in
        [("a.b.0.c", "deep"), ("a.d.e", "12"), ("big", "123456789012345678901"), ("e", "12")]
    {
        let row = read(format!("\u{feff}\r\n{line}\r\n"), &keyed(path)).remove(0).unwrap();
        assert_eq!((row.line, &*row.key, &*row.payload), (2, key, line.as_bytes()));
    }
}

#[test]
fn a_missing_field_lists_those_that_exist() {
    assert_contains(
        &first_error("Title\n\nname,role\nbo,admin\n", "user"),
        &[r#"no field "user""#, "name, role"],
    );
    // Here the name is a value, and must not be taken for a header.
    assert_contains(&first_error("name,role\nbo,user\ncy,admin\n", "user"), &["name, role"]);
    assert_contains(&first_error(r#"{"n":1,"who":{"id":2}}"#, "id"), &["line 1", "n, who.id"]);
}

#[test]
fn a_bad_row_is_named_by_line_and_cause() {
    let cases: &[(&[u8], &[&str])] = &[
        (b"id,n\n\na,1\nb\n", &["line 4", "1 cell but the header has 2"]),
        (b"id,n\na,1\nb,1,5\n", &["line 3", "3 cells", "needs quotes"]),
        (b"id,n,m\na,1,\nb,1,5,\n", &["line 3", "4 cells"]),
        (b"id,n\r\na,\"x\r\ny\"\r\n,2\r\n", &["line 4", "is empty", "--allow-empty-key"]),
        (b"id,n\na,\"1\nb,2\n", &["line 2", "never closed"]),
        (b"id,n\na,\"1\nb,\"2\"\n", &["line 2", "runs to line 3"]),
        (b"id,n\na,\"1\"2\n", &["line 2", "after its closing quote"]),
        (b"id,n\na,caf\xe9\n", &["line 2", "byte 6", "--encoding"]),
        (b"\xff\xfei\0d\0\n\0\0\xd8x\0", &["line 2", "not valid text"]),
        (b"{\"id\":1}\n{\"id\":2,}\n", &["line 2", "not valid JSON", "column 9"]),
        (b"{\"id\":1}\n7\n", &["line 2", "not a JSON object"]),
        (b"{\"id\":null}", &["line 1", "is empty"]),
        (b"{\"id\":{\"n\":1}}", &["line 1", "id.n"]),
        (b"# export\n{\"id\":1}", &["--format jsonl --from-line 2"]),
        (b"[{\"id\":1}]", &["jq -c '.[]'"]),
        (b"{\n  \"id\": 1\n}", &["jq -c ."]),
        (b"\x1f\x8b\x08\0", &["unpack a compressed file"]),
        (b"PK\x03\x04", &["save it as CSV"]),
    ];
    for (input, parts) in cases {
        assert_contains(&first_error(input, "id"), parts);
    }
}

#[test]
fn a_named_encoding_or_format_is_used() {
    let options = Options { encoding: Some(encoding_rs::WINDOWS_1252), ..keyed("id") };
    assert_eq!(read(b"id\ncaf\xe9", &options)[0].as_ref().unwrap().key, "café");
    let options = Options { format: Format::Tsv, ..Options::default() };
    assert_eq!(
        read("a,b,c\td\n1,2\t3", &options)[0].as_ref().unwrap().payload,
        br#"{"a,b,c":"1,2","d":"3"}"#
    );
}

#[test]
fn a_byte_order_mark_overrides_the_named_encoding() {
    let options = Options { encoding: Some(encoding_rs::WINDOWS_1252), ..keyed("id") };
    let text = "\u{feff}id\ncafé";
    for input in [text.into(), utf16(text, u16::to_be_bytes)] {
        assert_eq!(read(input, &options)[0].as_ref().unwrap().key, "café");
    }
}

#[test]
fn utf16_without_a_byte_order_mark_is_refused_until_its_encoding_is_named() {
    let orders = [(u16::to_le_bytes as fn(_) -> _, UTF_16LE), (u16::to_be_bytes, UTF_16BE)];
    for text in ["id,n\na,1\n", "{\"id\":\"a\"}\n"] {
        for (bytes, encoding) in orders {
            let input = utf16(text, bytes);
            for options in [keyed("id"), Options::default()] {
                for row in read(&input, &options) {
                    assert_contains(&row.unwrap_err(), &["--encoding utf-16le or utf-16be"]);
                }
            }
            let options = Options { encoding: Some(encoding), ..keyed("id") };
            assert_eq!(read(input, &options)[0].as_ref().unwrap().key, "a");
        }
    }
}

#[test]
fn invalid_bytes_are_never_replaced_and_utf8_is_never_changed() {
    for (input, encoding) in [
        (&b"\xff\xfei\0d\0\n\0a\0b"[..], None),
        (b"id\na\x82", Some(encoding_rs::SHIFT_JIS)),
        (b"id\na\xff", Some(encoding_rs::UTF_8)),
        (b"\xef\xbb\xbfid\na\xff", None),
    ] {
        let row = read(input, &Options { encoding, ..keyed("id") }).remove(0);
        assert_contains(&row.unwrap_err(), &["line 2", "not valid text"]);
    }
    assert_eq!(rows("\u{feff}id\na\u{fffd}", "id")[0].0, "a\u{fffd}");
}

#[test]
fn quotes_keep_spaces_and_separators_even_after_a_space() {
    let expected = json!({"id": " a ", "x": "b, c", "y": "5\" disk"});
    assert_eq!(rows("id, x, y\n\" a \" , \"b, c\", 5\" disk", "id"), [(" a ".into(), expected)]);
}

#[test]
fn going_on_from_a_line_passes_over_whatever_is_before_it() {
    let rows = read("id,n\na,\"open\nb,2\nc,3\n", &Options { from_line: Some(3), ..keyed("id") });
    let rows: Vec<_> = rows.into_iter().flatten().map(|row| (row.line, row.key)).collect();
    assert_eq!(rows, [(3, "b".into()), (4, "c".into())]);
}

#[test]
fn an_endless_row_is_refused_without_being_held() {
    for (start, filler) in [("id\n", b'x'), ("{\"", b'x'), ("id\n\"", b'\n')] {
        let mut reader =
            Reader::open(start.as_bytes().chain(io::repeat(filler)), keyed("id")).unwrap();
        assert_contains(&reader.next().unwrap().unwrap_err().to_string(), &["payload"]);
    }
    let input = format!("id\n{}\nb\n", "x".repeat(3 * PAYLOAD_BYTES));
    let mut reader = Reader::open(Cursor::new(input), keyed("id")).unwrap();
    assert!(matches!(reader.next(), Some(Err(Error::BadRow { line: 2, .. }))));
    assert_eq!(reader.next().unwrap().unwrap().line, 3);
}

proptest! {
    #[test]
    fn what_another_csv_writer_writes_is_read_back(
        cells in prop::collection::vec(prop::array::uniform2("[a-bé,;\t\"\r\n ]{0,6}"), 1..6),
        separator in prop::sample::select(&b",;\t"[..]),
    ) {
        let mut writer = csv::WriterBuilder::new().delimiter(separator).from_writer(Vec::new());
        writer.write_record(["id", "x", "y"]).unwrap();
        for [x, y] in &cells {
            writer.write_record(["k", x, y]).unwrap();
        }
        let expected: Vec<_> =
            cells.iter().map(|[x, y]| ("k".to_owned(), json!({"id": "k", "x": x, "y": y}))).collect();
        prop_assert_eq!(rows(writer.into_inner().unwrap(), "id"), expected);
    }

    #[test]
    fn any_input_gives_errors_or_json_objects(input in "(id|[\\[\\]{}\",;:\t\r\n 1é\0\u{feff}]){0,40}") {
        for row in read(&input, &keyed("id")).into_iter().flatten() {
            prop_assert!(serde_json::from_slice::<Value>(&row.payload).unwrap().is_object());
        }
    }
}
