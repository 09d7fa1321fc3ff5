//! Matches the field name that the user gave against the names in a file.

use crate::text;

/// The most names that an error message lists.
const LISTED_NAMES: usize = 50;

/// Whether two names differ only in letter case, spaces, underscores and hyphens.
pub fn is_similar(a: &str, b: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars()
            .filter(|&c| !c.is_whitespace() && c != '_' && c != '-')
            .flat_map(char::to_lowercase)
    }
    letters(a).eq(letters(b))
}

/// Returns the position of `wanted` among `names`. An exact match wins over a similar name. Two
/// equally good matches are an error.
pub fn find(names: &[impl AsRef<str>], wanted: &str) -> Result<Option<usize>, String> {
    for matches in [<str as PartialEq>::eq, is_similar] {
        let mut found = (0..names.len()).filter(|&index| matches(names[index].as_ref(), wanted));
        match (found.next(), found.next()) {
            (None, _) => {}
            (Some(index), None) => return Ok(Some(index)),
            (Some(a), Some(b)) => {
                let (a, b) = (names[a].as_ref(), names[b].as_ref());
                return Err(format!("the field {wanted:?} could be {a:?} or {b:?}"));
            }
        }
    }
    Ok(None)
}

/// The error message for a missing field. It lists the fields that do exist.
pub fn missing(wanted: &str, names: &[impl AsRef<str>]) -> String {
    let names: Vec<_> = names.iter().map(AsRef::as_ref).filter(|name| !name.is_empty()).collect();
    let listed: Vec<_> =
        names.iter().take(LISTED_NAMES).map(|name| text::truncate(name, 60)).collect();
    let listed = listed.join(", ");
    match names.len() {
        0 => format!("there is no field {wanted:?}, nor any other"),
        1..=LISTED_NAMES => format!("there is no field {wanted:?} (the fields are: {listed})"),
        _ => format!("there is no field {wanted:?} (the first fields are: {listed})"),
    }
}
