//! How settings are read and shown.

use keylane_core::ledger::Settings;

use super::rig::*;

fn set(text: &str) -> Result<Settings, String> {
    Settings::default().with(&parse(text)).map_err(|refusal| refusal.message)
}

#[test]
fn values_are_shown_as_they_can_be_written() {
    let given = "lease_timeout=90s max_bytes=1.5GiB hold_retry=off priority.a.b=3 rate_per_key=0.5/s event_ttl.x=120s";
    let settings = set(given).unwrap();
    let shown = "lease_timeout=90s max_bytes=1536MiB hold_retry=off priority.a.b=3 rate_per_key=0.5 event_ttl.x=2m";
    assert!(parse(shown).iter().all(|it| settings.list().contains(it)), "{:?}", settings.list());
    assert_eq!(Settings::default().with(&settings.list()).unwrap(), settings);
}

#[test]
fn default_gives_a_setting_its_default_back() {
    assert_eq!(
        set("max_attempts=1 priority.x=1 max_attempts=default priority.x=default").unwrap(),
        Settings::default()
    );
}

#[test]
fn bad_setting_is_named_with_what_would_do() {
    for (given, expected) in [
        ("lease_timout=1s", "did you mean lease_timeout?"),
        ("colour=red", "the settings are lease_timeout, "),
        ("lease_timeout=30", "a duration such as 250ms"),
        ("lease_timeout=off", "a duration such as 250ms"),
        ("lease_timeout=0s", "at least 10ms"),
        ("handler_timeout=9999years", "at most ten years, or off"),
        ("max_attempts=-1", "a whole number"),
        ("max_attempts=0", "at least 1"),
        ("max_bytes=1e99", "a size such as"),
        ("priority.alarm=10", "from 0 to 9"),
        ("priority=1", "did you mean priority.TYPE?"),
        ("rate_per_key=NaN", "events per second"),
        ("on_overflow=panic", "one of move, defer, stop, evict, ban"),
        ("low_priority_share=51%", "at most 50%"),
    ] {
        let message = set(given).unwrap_err();
        assert!(message.contains(expected), "{given}: {message}");
    }
}

#[test]
fn manual_lists_every_setting_with_its_default() {
    let manual = include_str!("../../../../../docs/settings.md");
    for (name, value) in Settings::default().list() {
        assert!(manual.contains(&format!("| `{name}` | `{value}` |")), "{name} = {value}");
    }
}

#[test]
fn settings_change_while_leases_are_out_and_survive_a_restart() {
    let mut rig = Rig::new("lease_timeout=10s");
    rig.push("a:1");
    let lease = rig.pull_one();
    rig.set("lease_timeout=1s");
    rig.pass(secs(5));
    rig.settle(lease.renew());
    rig.pass(secs(5));
    rig.settle(lease.renew());
    rig.restart();
    assert_eq!(rig.queue().settings().lease_timeout, secs(1));
}

#[test]
fn every_setting_can_be_reset_to_its_default() {
    let defaults = keylane_core::ledger::Settings::default();
    for (name, _) in defaults.list() {
        assert_eq!(defaults.with(&[(name, "default".into())]).as_ref(), Ok(&defaults));
    }
}
