//! Finding the field that the user means among the names that a file has.

use crate::cli::text;

/// How many names an error lists.
const LISTED: usize = 50;

/// Whether two names differ only in letter case and in what stands between their words.
pub fn alike(a: &str, b: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars()
            .filter(|&c| !c.is_whitespace() && c != '_' && c != '-')
            .flat_map(char::to_lowercase)
    }
    letters(a).eq(letters(b))
}

/// The position of `wanted` among `names`: as it is spelled, or else the one that is [`alike`].
pub fn find(names: &[impl AsRef<str>], wanted: &str) -> Result<Option<usize>, String> {
    for same in [<str as PartialEq>::eq, alike] {
        let mut found = (0..names.len()).filter(|&index| same(names[index].as_ref(), wanted));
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

/// Says that `wanted` is not among `names`, and what is.
pub fn missing(wanted: &str, names: &[impl AsRef<str>]) -> String {
    let names: Vec<_> = names.iter().map(AsRef::as_ref).filter(|name| !name.is_empty()).collect();
    let listed: Vec<_> = names.iter().take(LISTED).map(|name| text::cut(name, 60)).collect();
    let listed = listed.join(", ");
    match names.len() {
        0 => format!("there is no field {wanted:?}, nor any other"),
        1..=LISTED => format!("there is no field {wanted:?} (the fields are: {listed})"),
        _ => format!("there is no field {wanted:?} (the first fields are: {listed})"),
    }
}
