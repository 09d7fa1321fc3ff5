//! Reads a text file that a person may have written: settings, a password or a secret.
//!
//! No error quotes the file.

use std::{
    fs::File,
    io::{self, ErrorKind, Read},
    path::Path,
};

use crate::text;

pub fn read(path: &Path, max_bytes: usize) -> io::Result<String> {
    read_from(File::open(path)?, max_bytes)
}

/// Takes UTF-8, or UTF-16 with a byte-order mark. The result has no such mark, and LF for CRLF.
pub fn read_from(reader: impl Read, max_bytes: usize) -> io::Result<String> {
    let mut bytes = Vec::new();
    if reader.take(max_bytes as u64 + 1).read_to_end(&mut bytes)? > max_bytes {
        let cause = format!("it is larger than {}", text::size(max_bytes as u64));
        return Err(io::Error::new(ErrorKind::FileTooLarge, cause));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    match text.lines().position(|line| is_malformed && line.contains(char::REPLACEMENT_CHARACTER)) {
        Some(index) => {
            let cause = format!("line {}: it is not UTF-8: save the file as that", index + 1);
            Err(io::Error::new(ErrorKind::InvalidData, cause))
        }
        None => Ok(text.replace("\r\n", "\n")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let utf16 = "\u{feff}é\r\nb".encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
        for bytes in ["é\nb".as_bytes(), "\u{feff}é\r\nb".as_bytes(), &utf16] {
            assert_eq!(read_from(bytes, 100).unwrap(), "é\nb");
        }
    }

    #[test]
    fn an_endless_file_and_invalid_text_are_refused() {
        assert_eq!(read_from(io::repeat(0), 100).unwrap_err().kind(), ErrorKind::FileTooLarge);
        let error = read_from(&b"a\nsecret\xe9"[..], 100).unwrap_err().to_string();
        assert!(error.starts_with("line 2: ") && !error.contains("secret"), "{error}");
    }
}
