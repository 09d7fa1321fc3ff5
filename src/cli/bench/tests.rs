//! The benchmark's checker accepts ordered deliveries and redeliveries, and rejects all else.

use super::checker::{Checker, Stamp, Violation};

/// Checks these `(id, sequence)` deliveries against the three events that key 1 was sent.
fn check_deliveries(deliveries: &[(u64, u32)]) -> Result<u64, Violation> {
    let checker = Checker::new(2);
    for &(id, sequence) in deliveries {
        let mut payload = Vec::new();
        Stamp { key: 1, sequence, scheduled: 0 }.write(&mut payload);
        checker.observe("1", id, &payload);
    }
    checker.finish(&[0, 3])
}

#[test]
fn checker_passes_order_and_replays_and_fails_all_else() {
    use Violation::*;
    assert_eq!(check_deliveries(&[(10, 0), (11, 1), (12, 2)]), Ok(0));
    assert_eq!(check_deliveries(&[(10, 0), (11, 1), (10, 0), (11, 1), (12, 2)]), Ok(2));
    assert_eq!(
        check_deliveries(&[(10, 0), (12, 2), (11, 1)]),
        Err(OutOfOrder { key: 1, got: 2, expected: 1 })
    );
    assert_eq!(
        check_deliveries(&[(10, 0), (11, 0), (12, 1), (13, 2)]),
        Err(StoredTwice { key: 1, sequence: 0 })
    );
    assert_eq!(check_deliveries(&[(10, 0), (11, 1)]), Err(WrongCount { key: 1, got: 2, sent: 3 }));
    let checker = Checker::new(2);
    checker.observe("1", 10, &[0; 16]);
    assert_eq!(checker.finish(&[0, 0]), Err(WrongPayload { key: "1".into() }));
}
