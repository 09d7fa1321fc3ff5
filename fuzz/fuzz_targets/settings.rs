//! Settings that are accepted read back as they are shown.

#![no_main]

use keylane_core::ledger::Settings;

// A name is one of the known ones, by its position, or any text.
libfuzzer_sys::fuzz_target!(|changes: Vec<(Result<u8, &str>, &str)>| {
    let known = Settings::default().list();
    let changes = changes.into_iter().map(|(name, value)| {
        let name =
            name.map_or_else(str::to_owned, |at| known[usize::from(at) % known.len()].0.clone());
        (name, value.to_owned())
    });
    if let Ok(settings) = Settings::default().with(&changes.collect::<Vec<_>>()) {
        assert_eq!(Settings::default().with(&settings.list()), Ok(settings));
    }
});
