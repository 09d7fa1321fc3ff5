//! The file reader of `keylane push` ends on any input, and gives its rows in order.

#![no_main]

// These are modules of the `keylane` binary, which no crate can depend on.
#[allow(dead_code)]
#[path = "../../src/cli/input/mod.rs"]
mod input;
#[allow(dead_code)]
#[path = "../../src/cli/text.rs"]
mod text;

use std::io::Cursor;

use input::{Format, Options, Reader};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((choices, file)) = data.split_first() else { return };
    let chosen = |bit: u8| choices >> bit & 1 == 1;
    let options = Options {
        format: [Format::Auto, Format::Csv, Format::Tsv, Format::Jsonl][usize::from(choices % 4)],
        key_field: Some(if chosen(2) { "k.a" } else { "k" }.into()),
        type_field: chosen(3).then(|| "t".into()),
        dedup_field: chosen(4).then(|| "d".into()),
        allow_empty_key: chosen(5),
        from_line: chosen(6).then_some(3),
        ..Options::default()
    };
    let Ok(reader) = Reader::open(Cursor::new(file.to_vec()), options.clone()) else { return };
    let mut last_line = 0;
    for (count, row) in reader.enumerate() {
        assert!(count <= file.len(), "more rows than bytes");
        let Ok(row) = row else { continue };
        assert!(last_line < row.line && row.line <= row.last_line, "{row:?}");
        assert!(options.allow_empty_key || !row.key.is_empty());
        last_line = row.last_line;
    }
});
