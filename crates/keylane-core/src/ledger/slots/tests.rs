use super::*;

fn slot(id: u64) -> Slot {
    Slot::pack(id, 0, id as u32 % 1000, id)
}

/// The short lists keep changing between no event, one and several. The long ones cross `SHORT` and `LONG`.
#[test]
fn behaves_like_a_list_at_every_length_and_leaves_its_clones_unchanged() {
    let mut random = fastrand::Rng::with_seed(1);
    for most_pushed in [1, 3, 2 * LONG] {
        let (mut slots, mut list, mut next) = (Slots::default(), Vec::new(), 1);
        for _ in 0..3000 {
            let before = (slots.clone(), list.clone());
            for _ in 0..random.usize(..=most_pushed) {
                slots.push(slot(next));
                list.push(slot(next));
                next += 1;
            }
            let oldest = list.first().map_or(next, |slot| slot.id().0);
            let id = EventId(random.u64(oldest - 1..=next));
            assert_eq!(slots.find(id), list.iter().copied().find(|slot| slot.id() == id));

            let mut removed = Vec::new();
            let expected: Vec<_> = match random.u8(..3) {
                0 => {
                    slots.remove_through(id, |slot| removed.push(slot));
                    list.extract_if(.., |slot| slot.id() <= id).collect()
                }
                1 => {
                    removed = slots.split_off(id);
                    list.extract_if(.., |slot| slot.id() >= id).collect()
                }
                _ => {
                    let ids: Vec<_> =
                        (id.0..=next).filter(|_| random.bool()).map(EventId).collect();
                    slots.remove(&ids, |slot| removed.push(slot));
                    list.extract_if(.., |slot| ids.contains(&slot.id())).collect()
                }
            };
            assert_eq!(removed, expected);
            assert_eq!(slots.iter().collect::<Vec<_>>(), list);
            assert_eq!((slots.back(), slots.get(list.len())), (list.last().copied(), None));
            assert_eq!(before.0.iter().collect::<Vec<_>>(), before.1);

            let stored = postcard::to_stdvec(&slots).unwrap();
            assert_eq!(postcard::from_bytes::<Slots>(&stored).unwrap(), slots);
        }
    }
}

#[test]
fn a_single_event_needs_no_allocation_even_after_a_restart() {
    let mut slots = Slots::default();
    slots.push(slot(7));
    assert!(matches!(slots, Slots::One(_)));

    let stored = postcard::to_stdvec(&slots).unwrap();
    assert!(matches!(postcard::from_bytes(&stored), Ok(Slots::One(_))));
}
