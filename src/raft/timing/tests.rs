use std::time::Duration;

use super::Timing;

#[tokio::test]
async fn leader_lease_is_longer_only_for_responses_that_imply_a_vote_lock() {
    let later = async || {
        tokio::time::sleep(Duration::from_millis(1)).await;
        tokio::time::Instant::now()
    };
    let (mut timing, margin, early) = (Timing::default(), Duration::from_secs(1), later().await);
    let usual = timing.leader_lease_end(1, early) - early;
    timing.set_margin(margin);
    assert_eq!(timing.leader_lease_end(1, early), early + usual);

    let asked = later().await;
    assert_eq!(timing.leader_lease_end(1, asked), asked + usual + margin);
    timing.record_response_without_lock();
    assert_eq!(timing.leader_lease_end(1, asked), asked + usual);
}
